"""Running a NumPyro model at given values, and reading its structure."""
