"""The rewrites, and `optimize`, which runs them."""
