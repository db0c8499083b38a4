"""What `fit` returns, and how it is made from the draws."""
