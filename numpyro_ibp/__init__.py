"""The Indian buffet process and the beta process for NumPyro."""
