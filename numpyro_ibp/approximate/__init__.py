"""The mathematics of the approximate methods. Pure JAX."""
