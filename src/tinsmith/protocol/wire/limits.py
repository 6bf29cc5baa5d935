"""How much one request may ask for. `docs/server.md` lists these."""

BODY_BYTES = 64 * 2**20
"""A protobuf training request, before and after decompression."""
JSON_BYTES = 32 * 2**20
"""A JSON request that carries tokens."""
SMALL_BYTES = 2**20
"""Any other request."""
DATUMS = 2**15
CHUNKS = 2**14
"""Of one prompt or datum."""
IMAGES = 4096
IMAGE_PIXELS = 2**25
"""Of one picture, before it is resized."""
REQUEST_PIXELS = 2**29
"""Of all the pictures in a request."""
JPEG_SCANS = 256
IMAGE_SECONDS = 20
"""Processor time for a request's pictures: once for their headers, and once for their pixels."""
SPANS = 2**17
"""The runs of sampled targets in a training request."""
CELLS = 2**24
"""Tokens times targets in a training request, or prompt tokens times scores in a sampling request."""
FREE_CELLS = 2**20
CELLS_PER_BYTE = 8
"""Beyond `FREE_CELLS`, what sparse or uneven targets may be padded to. A sparse row of 160 columns always fits."""
SAMPLES = 1024
TOP_K = 1024
"""Top-k logprobs, or alternative tokens, for each position."""
SAMPLED_CELLS = 2**24
"""Samples times tokens times top-k logprobs, with the prompt's scores. Each is 8 bytes of a result."""
OPENAI_ENTRIES = 2**22
"""The tokens that an OpenAI reply echoes or lists with logprobs, each with its top logprobs."""
STOPS = 256
STOP_LENGTH = 1024
BIASES = 4096
"""The tokens in `logit_bias`."""
TOOLS = 512
SCHEMA_CHARACTERS = 2**19
"""Of a request's tools, or of its `response_format`, as JSON."""
GRAMMAR_CHARACTERS = 2**22
GRAMMAR_SECONDS = 2
"""Processor time to compile a grammar."""
METADATA_CHARACTERS = 2**16


def most_cells(sent_bytes: int) -> int:
    """How many cells the targets of a request may fill once they are dense and equally wide."""
    return min(CELLS, max(FREE_CELLS, CELLS_PER_BYTE * sent_bytes))
