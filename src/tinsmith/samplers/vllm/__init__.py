"""What is particular to vLLM as a remote sampler. Only `extension/` imports vLLM or torch; it runs in the server."""
