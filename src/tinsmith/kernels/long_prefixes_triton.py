"""The part of the keys' and the values' gradients that comes from the rows after a long prefix.

A system prompt's has a term from every call to cuDNN, which are too many to add up in bfloat16.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


class PrefixSums(NamedTuple):
    """For the rows that lie in any long prefix."""

    places: Tensor
    """int32 [rows]: each row's place in the sums, or -1."""
    keys: Tensor
    """float32 [places, kv_heads, head_dim]"""
    values: Tensor


def empty_sums(places: Tensor, count: int, k: Tensor) -> PrefixSums:
    """For `count` rows of keys like these."""
    return PrefixSums(places, *k.new_zeros(2, count, *k.shape[1:], dtype=torch.float32))


def add_to_sums(sums: PrefixSums, rows: Tensor, of_keys: Tensor, of_values: Tensor) -> None:
    """Add the terms of some distinct `rows`."""
    width = of_keys[0].numel()
    _add[len(rows), triton.cdiv(width, BLOCK)](*sums, rows, of_keys.contiguous(), of_values.contiguous(), width, BLOCK)


@triton.jit
def _add(
    places: tl.tensor,  # These three are the `PrefixSums`.
    key_sums: tl.tensor,
    value_sums: tl.tensor,
    rows: tl.tensor,  # [terms]
    of_keys: tl.tensor,  # [terms, WIDTH]
    of_values: tl.tensor,  # [terms, WIDTH]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Some columns of one row."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    sums = tl.load(places + tl.load(rows + tl.program_id(0))).to(tl.int64) * WIDTH + columns
    terms = tl.program_id(0).to(tl.int64) * WIDTH + columns
    key_sum = tl.load(key_sums + sums, mask) + tl.load(of_keys + terms, mask)
    value_sum = tl.load(value_sums + sums, mask) + tl.load(of_values + terms, mask)
    tl.store(key_sums + sums, key_sum, mask)
    tl.store(value_sums + sums, value_sum, mask)


@triton.jit
def load_sums(
    sums: tl.tensor,  # of the keys, or of the values
    places: tl.tensor,  # [rows]
    head: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """[rows, DIM], with zeros for the rows that lie in no prefix."""
    cells = (places[:, None].to(tl.int64) * KV_HEADS + head) * DIM + tl.arange(0, DIM)[None, :]
    return tl.load(sums + cells, places[:, None] >= 0, 0.0)
