"""vLLM in place of any backend's own sampler. Only `extension/` imports vLLM or torch, and it runs in the server."""
