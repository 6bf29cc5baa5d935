"""The arithmetic of flash attention, for one tile and one step of its loop.

`attention_triton` and `tree_attention_triton` find their rows in different ways, and then both compute with these.
`lse` is each row's log-sum-exp of its scores, in base 2, and `delta` is its `grad_output . output`.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from tinsmith.kernels.early_launch import HOPPER
from tinsmith.kernels.pointwise_triton import LOG2_E

WIDEST_IN_REGISTERS = tl.constexpr(128)
MOST_THREADS = tl.constexpr(256)
"""In a program of these kernels."""


@triton.jit
def in_registers(tile: tl.tensor) -> tl.tensor:
    """The same values, for a loop that multiplies by them in each step.

    On Hopper, a tile that was loaded is read from shared memory in each product. A product's result is not.
    """
    IS_HOPPER: tl.constexpr = cuda_capability_geq(HOPPER) and not cuda_capability_geq(HOPPER + 1)
    if IS_HOPPER and tile.dtype == tl.bfloat16 and tile.shape[1] <= WIDEST_IN_REGISTERS:
        left = tl.zeros((tile.shape[0], 16), tile.dtype)
        right = tl.zeros((16, tile.shape[1]), tile.dtype)
        tile = tl.dot(left, right, tile.to(tl.float32)).to(tile.dtype)
    return tile


@triton.jit
def load_by_row(numbers: tl.tensor, first: tl.tensor, end: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """[STEP]: a number for each row from the `first` on. Beyond the `end`, the last repeats.

    Triton has each thread fetch all that it uses of a vector that is shorter than there are threads. So this loads
    several copies, which the threads fetch together, and keeps one.
    """
    copies = tl.load(numbers + tl.minimum(first + tl.arange(0, MOST_THREADS) % STEP, end - 1))
    for _ in tl.static_range(4):
        if copies.shape[0] > STEP:
            copies = copies.reshape(2, copies.shape[0] // 2).T.split()[0]
    tl.static_assert(copies.shape[0] == STEP)
    return copies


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
    keys: tl.tensor,  # [TILE, DIM]
    values: tl.tensor,  # [TILE, DIM]
    queries: tl.tensor,  # [STEP, DIM]
    grad_rows: tl.tensor,  # [STEP, DIM]
    lse: tl.tensor,  # [STEP]
    delta: tl.tensor,  # [STEP]
    visible: tl.tensor,  # [TILE, STEP]
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sums plus these queries' part of the keys' and the values' gradients. The keys' still lacks `SCALE`."""
    scores = tl.dot(keys, tl.trans(queries), input_precision="ieee")
    probs = tl.where(visible, tl.exp2(scores * (SCALE * LOG2_E) - lse[None, :]), 0.0)
    acc_v = tl.dot(probs.to(queries.dtype), grad_rows, acc_v, input_precision="ieee")
    grad_probs = tl.dot(values, tl.trans(grad_rows), input_precision="ieee")
    grad_scores = probs * (grad_probs - delta[None, :])
    acc_k = tl.dot(grad_scores.to(queries.dtype), queries, acc_k, input_precision="ieee")
    return acc_k, acc_v


@triton.jit
def within(rows: tl.tensor, firsts: tl.tensor, stops: tl.tensor) -> tl.tensor:
    """[ranges, rows]: whether each row lies in each range. Without a sign, one comparison checks both ends."""
    sizes = tl.maximum(stops - firsts, 0)
    return (rows[None, :] - firsts[:, None]).to(tl.uint32) < sizes[:, None].to(tl.uint32)
