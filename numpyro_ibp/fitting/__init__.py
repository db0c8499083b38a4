"""`fit` and `Fit`: methods, growth, checkpoints, and placement on devices."""
