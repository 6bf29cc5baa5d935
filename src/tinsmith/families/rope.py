"""Rotary position embeddings (RoPE), and the ways to stretch them over a longer context."""

import logging
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tinsmith.errors import UserError
from tinsmith.families.config import Config

log = logging.getLogger(__name__)

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    """How a position rotates each pair of a head's channels.

    `linear` scaling slows every pair by `factor`. `llama3` and `yarn` slow only the pairs that turn few times within
    the `original_length`, keep those that turn often, and blend the ones between.
    """

    theta: float
    scaling: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    """A pair that turns fewer times than this is slowed. YaRN's configs call it `beta_slow`."""
    high_freq_factor: float = 4.0
    """A pair that turns more times than this is kept. YaRN's configs call it `beta_fast`."""
    original_length: int = 8192
    attention_factor: float = 1.0
    """Multiplies the cosines and sines, and so both queries and keys. Only YaRN sets it."""
    truncate: bool = True
    """Whether YaRN's blend begins and ends at whole pairs."""

    @property
    def reach(self) -> int:
        """The context that YaRN is set up for, which a config's `max_position_embeddings` often leaves out; or 0."""
        return int(self.original_length * self.factor) if self.scaling == "yarn" else 0

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Radians per position for each pair of channels, rounded at the same places as in transformers."""
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        periods = (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        frequencies = 1 / periods
        factor = np.float32(self.factor)
        if self.scaling == "llama3":
            turns = self.original_length / (2 * math.pi / frequencies)
            kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clip(0, 1)
            return (1 - kept) * frequencies / factor + kept * frequencies
        if self.scaling == "yarn":
            kept = 1 - self._yarn_ramp(head_dim)
            return 1 / (factor * periods) * (1 - kept) + frequencies * kept
        return frequencies / factor

    def stored_settings(self) -> dict[str, Any]:
        """What a checkpoint records. The keys are a stored format, and never change."""
        settings = {
            "theta": self.theta,
            "scaling": self.scaling,
            "factor": self.factor,
            "low_freq_factor": self.low_freq_factor,
            "high_freq_factor": self.high_freq_factor,
            "original_length": self.original_length,
        }
        if self.scaling == "yarn":
            settings |= {"attention_factor": self.attention_factor, "truncate": self.truncate}
        return settings

    def _yarn_ramp(self, head_dim: int) -> np.ndarray:
        """For each pair, 0 if it is kept and 1 if it is slowed. The ramp between is linear in the pair's index."""

        def pair_that_turns(times: float) -> float:
            return head_dim * math.log(self.original_length / (times * 2 * math.pi)) / (2 * math.log(self.theta))

        first = pair_that_turns(self.high_freq_factor)
        last = pair_that_turns(self.low_freq_factor)
        if self.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, head_dim - 1)
        width = last - first or 0.001
        pairs = np.arange(head_dim // 2, dtype=np.float32)
        return ((pairs - first) / width).clip(0, 1)


def read_rope(config: Config) -> Rope:
    """From `rope_parameters`, or from the older keys `rope_scaling` and `rope_theta`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in rope.values()):
        raise UserError("RoPE parameters for each type of layer are not supported.")
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if scaling not in ROPE_TYPES:
        raise UserError(f"The RoPE scaling {scaling} is not supported; Tinsmith runs {', '.join(ROPE_TYPES)}.")
    theta = float(rope.get("rope_theta") or config.get("rope_theta") or 10_000)
    if scaling == "linear":
        return Rope(theta, scaling, rope["factor"])
    if scaling == "llama3":
        return Rope(
            theta,
            scaling,
            rope["factor"],
            low_freq_factor=rope["low_freq_factor"],
            high_freq_factor=rope["high_freq_factor"],
            original_length=rope["original_max_position_embeddings"],
        )
    if scaling == "yarn":
        return _read_yarn(config, rope, theta)
    return Rope(theta)


def _read_yarn(config: Config, rope: dict[str, Any], theta: float) -> Rope:
    if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
        raise UserError("YaRN with a partial_rotary_factor is not supported.")
    key = "original_max_position_embeddings"
    original_length = config.get(key) or rope.get(key) or config["max_position_embeddings"]
    factor = rope["factor"]
    if factor is None:
        factor = config["max_position_embeddings"] / original_length
    if not isinstance(factor, int | float) or factor <= 0:
        raise UserError(f"YaRN's factor must be a positive number, not {factor!r}.")
    return Rope(
        theta,
        "yarn",
        factor,
        low_freq_factor=rope.get("beta_slow") or 1,
        high_freq_factor=rope.get("beta_fast") or 32,
        original_length=original_length,
        attention_factor=_read_attention_factor(rope, factor),
        truncate=bool(rope.get("truncate", True)),
    )


def _read_attention_factor(rope: dict[str, Any], factor: float) -> float:
    def magnitude(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(factor, 1))

    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return magnitude(rope["mscale"]) / magnitude(rope["mscale_all_dim"])
    if rope.get("attn_factor", 1) != 1:
        _warn_of_attn_factor(magnitude(1) * rope["attn_factor"])
    return magnitude(1)


@cache
def _warn_of_attn_factor(in_vllm: float) -> None:
    """Once in a process, however often the config is read."""
    log.warning(
        "config.json sets YaRN's attn_factor, which vLLM applies and transformers does not. Tinsmith computes what "
        "transformers does; for vLLM's numbers, add attention_factor: %.7g beside it.",
        in_vllm,
    )
