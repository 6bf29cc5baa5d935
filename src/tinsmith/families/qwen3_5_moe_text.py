"""A copy of a Qwen3.5 mixture of experts without its vision tower."""

from tinsmith.families.qwen3_5_moe import CLASS_PREFIX, NORM_OFFSET, read_layers

__all__ = ["CLASS_PREFIX", "NORM_OFFSET", "read_layers"]
