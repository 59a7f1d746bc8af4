"""Running models and parts of them, and comparing the results."""
