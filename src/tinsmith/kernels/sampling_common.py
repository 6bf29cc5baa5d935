"""What the reference and the Triton kernels must agree on in order to draw the same tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 512
"""How many tokens of the vocabulary make a block. Changing it changes what every seed draws."""
COLDEST = 1e-30
"""Temperatures are kept between this and its inverse, so that what multiplies the logits is finite and above 0."""


class Draws(NamedTuple):
    """How to draw from each row. Top-p applies to what top-k leaves; tokens that tie with the last one kept stay."""

    keys: Tensor
    """int64: all the randomness."""
    temperature: Tensor
    """float32, with 0 for the likeliest token."""
    top_k: Tensor
    """int32, with 0 for all."""
    top_p: Tensor


class Masses(NamedTuple):
    """All that a draw without truncation needs of the logits, until it has picked a block."""

    table: Tensor
    """float32 [rows, 2, tiles]: each tile's largest logit, then its mass after temperature, relative to that logit."""
    tile: int
    """How many logits make a tile. It divides `BLOCK`."""


def inverse_temperature(temperature: Tensor) -> Tensor:
    """What multiplies the logits for reported logprobs, which at temperature 0 are the raw model's."""
    return torch.where(temperature == 0, 1.0, 1 / temperature.clamp(COLDEST, 1 / COLDEST))
