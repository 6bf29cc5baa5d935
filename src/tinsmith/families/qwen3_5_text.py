"""A copy of a Qwen3.5 model without its vision tower."""

from tinsmith.families.qwen3_5 import CLASS_PREFIX, NORM_OFFSET, read_layers

__all__ = ["CLASS_PREFIX", "NORM_OFFSET", "read_layers"]
