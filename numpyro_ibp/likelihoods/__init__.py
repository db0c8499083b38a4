"""Likelihoods: densities, sufficient statistics and conditional updates, in pure JAX."""
