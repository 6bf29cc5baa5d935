"""The arithmetic of attention over `key_blocks`, which decoding shares with the exact mode's training and prefill.

A *line* is one head of one query. A line's running softmax is its *peak* (the largest score so far, in base 2), the
*total* of its weights relative to that peak, and the *weighted* sum of the values.
Keys that a line cannot see change nothing.
"""

import triton
import triton.language as tl

from tinsmith.kernels import key_blocks
from tinsmith.kernels.pointwise_triton import LOG2_E

PER_DOUBLING = tl.constexpr(key_blocks.PER_DOUBLING)
NO_PEAK = tl.constexpr(-1e30)
"""The largest score of no keys. It is finite, as -inf minus -inf is NaN."""
SAME_ROUNDING = {"enable_fp_fusion": False}
"""A launch option. Whether a product and a sum are fused into one rounding must not be left to the compiler."""


@triton.jit
def block_start(block: tl.tensor, SHORTEST: tl.constexpr) -> tl.tensor:
    """The position of a block's first key."""
    doublings = tl.maximum(block // PER_DOUBLING - 1, 0)
    return ((block - doublings * PER_DOUBLING) << doublings) * SHORTEST


@triton.jit
def starts_block(position: tl.tensor, SHORTEST: tl.constexpr) -> tl.tensor:
    """Whether a later block than the first starts here. Such a position has at most four significant bits."""
    lowest_bit = position & -position
    return (lowest_bit >= SHORTEST) & (2 * PER_DOUBLING * lowest_bit > position)


@triton.jit
def oldest_key(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    oldest = position * 0
    if WINDOW is not None:
        oldest = tl.maximum(position - WINDOW + 1, 0)
    return oldest


@triton.jit
def before_any_key(sinks: tl.tensor, heads: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The running softmax of `heads` [lines, 1] that have seen at most their sink."""
    total = tl.zeros(heads.shape, tl.float32)
    peak = total + NO_PEAK
    if sinks is not None:
        peak = tl.load(sinks + heads).to(tl.float32) * LOG2_E
        total += 1.0
    return peak, total, tl.zeros((heads.shape[0], WIDTH), tl.float32)


@triton.jit
def fold_keys(
    peak: tl.tensor,  # [lines, 1]
    total: tl.tensor,  # [lines, 1]
    weighted: tl.tensor,  # [lines, WIDTH]
    queries: tl.tensor,  # [lines, WIDTH]
    keys: tl.tensor,  # [keys, WIDTH]
    values: tl.tensor,  # [keys, WIDTH]
    visible: tl.tensor,  # [lines, keys]
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A running softmax after some further keys."""
    scores = tl.where(visible, tl.dot(queries, tl.trans(keys), input_precision="ieee"), -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True) * SCALE)
    weights = tl.exp2(tl.fma(scores, SCALE, -new_peak))
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1, keep_dims=True)
    weighted = tl.dot(weights.to(values.dtype), values, weighted * decay, input_precision="ieee")
    return new_peak, total, weighted


@triton.jit
def merge_block(
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    block_peak: tl.tensor,
    block_total: tl.tensor,
    block_weighted: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A running softmax after a further block, whose own softmax started afresh."""
    new_peak = tl.maximum(peak, block_peak)
    decay = tl.exp2(peak - new_peak)
    block_decay = tl.exp2(block_peak - new_peak)
    return new_peak, total * decay + block_total * block_decay, weighted * decay + block_weighted * block_decay
