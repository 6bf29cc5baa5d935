"""The arithmetic of flash attention, for one tile and one step of its loop.

`attention_triton` and `tree_attention_triton` find their rows in different ways, and then both compute with these.
`lse` is each row's log-sum-exp of its scores, in base 2, and `delta` is its `grad_output . output`.
"""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def start_softmax(
    WINDOW: tl.constexpr, TILE: tl.constexpr, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An online softmax before its first key: each row's largest score, its sum, and its weighted values."""
    row_max = tl.full((TILE,), -float("inf"), tl.float32)
    if WINDOW is not None:
        # The window may hide a row's whole first step of keys, and -inf minus -inf is NaN.
        row_max = tl.full((TILE,), -1e30, tl.float32)
    return row_max, tl.zeros((TILE,), tl.float32), tl.zeros((TILE, DIM), tl.float32)


@triton.jit
def softmax_step(
    row_max: tl.tensor,  # [TILE]
    row_sum: tl.tensor,  # [TILE]
    acc: tl.tensor,  # [TILE, DIM]
    queries: tl.tensor,  # [TILE, DIM]
    keys: tl.tensor,  # [STEP, DIM]
    values: tl.tensor,  # [STEP, DIM]
    query_positions: tl.tensor,  # [TILE]
    key_positions: tl.tensor,  # [STEP]
    is_on_diagonal: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The online softmax after these keys. Only on the diagonal can a key lie after a query."""
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if is_on_diagonal:
        scores = tl.where(key_positions[None, :] <= query_positions[:, None], scores, -float("inf"))
    if WINDOW is not None:
        scores = tl.where(query_positions[:, None] - key_positions[None, :] < WINDOW, scores, -float("inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1) * (SCALE * LOG2_E))
    probs = tl.exp2(scores * (SCALE * LOG2_E) - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    acc = tl.dot(probs.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
    return new_max, row_sum * rescale + tl.sum(probs, 1), acc


@triton.jit
def add_query_gradient(
    acc: tl.tensor,  # [TILE, DIM]
    queries: tl.tensor,  # [TILE, DIM]
    keys: tl.tensor,  # [STEP, DIM]
    values: tl.tensor,  # [STEP, DIM]
    grad_rows: tl.tensor,  # [TILE, DIM]
    lse: tl.tensor,  # [TILE]
    delta: tl.tensor,  # [TILE]
    query_positions: tl.tensor,  # [TILE]
    key_positions: tl.tensor,  # [STEP]
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    """`acc` plus these keys' part of the queries' gradient, which is yet to be multiplied by `SCALE`."""
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    probs = tl.exp2(scores * (SCALE * LOG2_E) - lse[:, None])
    probs = tl.where(key_positions[None, :] <= query_positions[:, None], probs, 0.0)
    if WINDOW is not None:
        probs = tl.where(query_positions[:, None] - key_positions[None, :] < WINDOW, probs, 0.0)
    grad_probs = tl.dot(grad_rows, tl.trans(values), input_precision="ieee")
    grad_scores = probs * (grad_probs - delta[:, None])
    return tl.dot(grad_scores.to(keys.dtype), keys, acc, input_precision="ieee")


@triton.jit
def add_key_gradients(
    acc_k: tl.tensor,  # [TILE, DIM]
    acc_v: tl.tensor,  # [TILE, DIM]
    probs: tl.tensor,  # [TILE, STEP], with 0 where a query does not see a key
    queries: tl.tensor,  # [STEP, DIM]
    values: tl.tensor,  # [TILE, DIM]
    grad_rows: tl.tensor,  # [STEP, DIM]
    delta: tl.tensor,  # [STEP]
) -> tuple[tl.tensor, tl.tensor]:
    """The sums plus these queries' part of the keys' and the values' gradients. The keys' still lacks `SCALE`."""
    acc_v = tl.dot(probs.to(queries.dtype), grad_rows, acc_v, input_precision="ieee")
    grad_probs = tl.dot(values, tl.trans(grad_rows), input_precision="ieee")
    grad_scores = probs * (grad_probs - delta[None, :])
    acc_k = tl.dot(grad_scores.to(queries.dtype), queries, acc_k, input_precision="ieee")
    return acc_k, acc_v
