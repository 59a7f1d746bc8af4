"""Running models: the kernel library, `Session`, and one runner per runtime."""
