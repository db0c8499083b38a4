"""Adapters between NumPyro and the samplers."""
