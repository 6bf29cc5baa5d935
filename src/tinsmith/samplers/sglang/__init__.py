"""What is particular to SGLang as a remote sampler. Only `extension/` imports SGLang or torch, in the server."""
