"""A self-hosted server for post-training language models through the Tinker SDK."""
