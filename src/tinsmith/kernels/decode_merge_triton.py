"""The last kernel of a decode step's attention, which merges each row's `key_blocks`."""

import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import exact, key_blocks
from tinsmith.kernels.early_launch import await_inputs, early_launch, launch_next
from tinsmith.kernels.key_blocks_triton import (
    NO_PEAK,
    SAME_ROUNDING,
    before_any_key,
    block_start,
    merge_block,
    oldest_key,
)

IN_ORDER = dict(SPAN=1, AT_ONCE=8, num_warps=1)
"""One block after the other, as the exact mode's training does."""
FEW_ROWS = 32
TOGETHER = dict(SPAN=32, AT_ONCE=1, num_warps=1)
"""For a step of few rows, which would wait for a long context's loads again and again."""


def merge_blocks(
    parts: Tensor, weights: Tensor, positions: Tensor, sinks: Tensor | None, window: int | None, output: Tensor
) -> None:
    """The tensors are shaped as for `_merge`."""
    rows, heads, blocks, dim = parts.shape
    settings = TOGETHER if rows <= FEW_ROWS and not exact.ENABLED else IN_ORDER
    sizes = dict(HEADS=heads, DIM=dim, WIDTH=triton.next_power_of_2(dim), WINDOW=window, SHORTEST=key_blocks.SHORTEST)
    options = SAME_ROUNDING | early_launch(output.device)
    _merge[rows, heads](parts, weights, blocks, positions, sinks, output, **sizes, **settings, **options)


@triton.jit
def _as_one_block(peak: tl.tensor, total: tl.tensor, weighted: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From the running softmaxes of some blocks, one under the other, to that of them all."""
    if peak.shape[0] > 1:
        highest = tl.max(peak, 0, keep_dims=True)
        decay = tl.exp2(peak - highest)
        peak = highest
        total = tl.sum(total * decay, 0, keep_dims=True)
        weighted = tl.sum(weighted * decay, 0, keep_dims=True)
    return peak, total, weighted


@triton.jit(do_not_specialize=["blocks"])
def _merge(
    parts: tl.tensor,  # [rows, HEADS, blocks, DIM]
    weights: tl.tensor,  # [rows, HEADS, blocks, 2]
    blocks: tl.tensor,
    positions: tl.tensor,  # [rows]
    sinks: tl.tensor,  # [HEADS], or None
    output: tl.tensor,  # out: [rows, HEADS, DIM]
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,  # blocks in one tile
    AT_ONCE: tl.constexpr,  # tiles whose loads overlap
    WINDOW: tl.constexpr,
    SHORTEST: tl.constexpr,
) -> None:
    """One head of one row."""
    launch_next()
    position = tl.load(positions + tl.program_id(0))  # No kernel of a step writes it.
    await_inputs()
    oldest = oldest_key(position, WINDOW)
    heads = tl.program_id(1) + tl.zeros((1, 1), tl.int32)
    lines = tl.program_id(0).to(tl.int64) * HEADS + heads
    channels = tl.arange(0, WIDTH)[None, :]
    peak, total, weighted = before_any_key(sinks, heads, WIDTH)
    first = 0
    while block_start(first, SHORTEST) <= position:
        loaded = ()  # type: tuple
        for tile in tl.static_range(AT_ONCE):
            block = first + tile * SPAN + tl.arange(0, SPAN)[:, None]
            is_seen = (block_start(block, SHORTEST) <= position) & (block_start(block + 1, SHORTEST) > oldest)
            part = lines * blocks + block
            block_peak = tl.load(weights + part * 2, is_seen, NO_PEAK)
            block_total = tl.load(weights + part * 2 + 1, is_seen, 0.0)
            block_weighted = tl.load(parts + part * DIM + channels, is_seen & (channels < DIM), 0.0)
            loaded += ((block_peak, block_total, block_weighted),)
        for tile in tl.static_range(AT_ONCE):
            block_peak, block_total, block_weighted = _as_one_block(*loaded[tile])
            peak, total, weighted = merge_block(peak, total, weighted, block_peak, block_total, block_weighted)
        first += AT_ONCE * SPAN
    tl.store(output + lines * DIM + channels, weighted / total, channels < DIM)
