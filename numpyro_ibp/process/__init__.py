"""The mathematics of the Indian buffet process and the beta process, in pure JAX."""
