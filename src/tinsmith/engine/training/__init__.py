"""Training requests, from their admission through the worker to their outcome, and again after a crash."""
