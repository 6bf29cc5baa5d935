"""How much one request may ask for. `docs/server.md` lists these."""

BODY_BYTES = 64 * 2**20
"""A protobuf training request, before and after decompression."""
JSON_BYTES = 32 * 2**20
"""A JSON request that carries tokens."""
SMALL_BYTES = 2**20
"""Any other request."""
DATUMS = 2**15
CELLS = 2**25
"""Tokens times targets in a training request, or prompt tokens times scores in a sampling request."""
SAMPLES = 1024
TOP_K = 1024
"""Top-k logprobs, or alternative tokens, for each position."""
SAMPLED_CELLS = 2**27
"""Samples times tokens times top-k logprobs; a protobuf message cannot pass 2 GiB."""
STOPS = 256
STOP_LENGTH = 1024
METADATA_CHARACTERS = 2**16
