"""Keeping a worker process running, calling it, and finding the request that crashes it."""
