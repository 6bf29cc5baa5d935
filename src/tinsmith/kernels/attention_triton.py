"""Flash attention over packed sequences, driven by a table of blocks, so that no length is ever compiled in.

No program reads past its own sequence, and the backward pass uses no atomics. `lse` is each row's log-sum-exp of its
scores, in base 2. `WINDOW` is the sliding window, or `None`, which compiles every line about it away.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tinsmith.kernels import attention_blocks
from tinsmith.kernels.attention_gradients_triton import (
    NOWHERE,
    Destination,
    Destinations,
    Rotating,
    destinations,
    store_gradient,
)
from tinsmith.kernels.attention_steps_triton import (
    add_key_gradients,
    add_query_gradient,
    in_registers,
    load_by_row,
    softmax_step,
    start_softmax,
    within,
)
from tinsmith.kernels.early_launch import await_inputs, early_launch
from tinsmith.kernels.sinks import add_sinks, sink_gradients
from tinsmith.kernels.tiles import HUGE_MEMORY, MEDIUM_MEMORY, has_memory, is_hopper

BLOCK = tl.constexpr(attention_blocks.BLOCK)


class Tuned(NamedTuple):
    """One kernel's settings for bfloat16 on an H100.

    A program keeps a tile of TILE tokens in registers, and walks over the other tokens STEP at a time.
    """

    usual: dict[str, int]
    wide: dict[str, int]
    """For heads beyond `WIDEST_TUNED`."""
    registers: int | None = None
    """The most that a thread may take with the `usual` settings, on Hopper."""


FORWARD = dict(TILE=64, STEP=64, num_warps=4, num_stages=3)
QUERY_BACKWARD = dict(TILE=64, STEP=32, num_warps=4, num_stages=3)
KEY_BACKWARD = dict(TILE=64, STEP=32, num_warps=4, num_stages=3)
FLOAT32 = dict(TILE=32, STEP=32, num_warps=4, num_stages=1)
WIDEST_TUNED = 128
WIDE = dict(TILE=32, STEP=32, num_warps=4, num_stages=2)
WIDE_FLOAT32 = dict(TILE=16, STEP=16, num_warps=4, num_stages=1)
"""For wider heads, whose tiles take twice the registers and shared memory."""
SMALL = dict(TILE=32, STEP=16, num_warps=4, num_stages=1)
SMALL_WIDE = dict(TILE=8, STEP=16, num_warps=4, num_stages=1)
"""For a GPU with little shared memory, in either type: a T4 multiplies bfloat16 as float32."""
TUNED_FORWARD = Tuned(FORWARD, wide=dict(TILE=128, STEP=64, num_warps=8, num_stages=2))
THREE_PROGRAMS = 168
"""With so many registers for each thread, a multiprocessor holds three programs of four warps."""
TUNED_QUERIES = Tuned(QUERY_BACKWARD, dict(TILE=128, STEP=32, num_warps=8, num_stages=2), THREE_PROGRAMS)
TUNED_KEYS = Tuned(KEY_BACKWARD, wide=dict(TILE=128, STEP=32, num_warps=8, num_stages=2))
TUNED_VALUES = Tuned(KEY_BACKWARD, wide=dict(TILE=128, STEP=32, num_warps=8, num_stages=3))


class Attention(torch.autograd.Function):
    """`packed_attention` on a GPU: one kernel forward, and backward one for the queries and one for keys and values."""

    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        blocks: torch.Tensor,
        window: int | None = None,
        sinks: torch.Tensor | None = None,
        qkv: torch.Tensor | None = None,
        rotating: Rotating | None = None,
    ) -> torch.Tensor:
        """Given the `qkv` that `q`, `k` and `v` were made from, the backward pass gives its gradient for theirs."""
        q, k, v = _kernel_inputs(q, k, v)
        tokens, heads, _ = q.shape
        output = torch.empty_like(q)
        lse = _empty_lse(q)
        _launch(_forward, TUNED_FORWARD, heads, window, blocks, q, k, v, lse, output)
        if sinks is not None:
            add_sinks(output, lse[:, :tokens], sinks)
        ctx.save_for_backward(blocks, q, k, v, lse, output, sinks, qkv)
        ctx.window = window
        ctx.rotating = rotating
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        blocks, q, k, v, lse, output, sinks, qkv = ctx.saved_tensors
        tokens, heads, _ = q.shape
        kv_heads = k.shape[1]
        grad = grad.contiguous()
        deltas = torch.empty_like(lse)
        to = destinations(q, k, qkv, ctx.rotating)
        for_queries = blocks, q, k, v, lse, output, grad, deltas, to.queries
        _launch(_query_backward, TUNED_QUERIES, heads, ctx.window, *for_queries)
        for tuned, outputs in key_launches(q, to):
            _launch(_key_backward, tuned, kv_heads, ctx.window, blocks, q, k, v, lse, grad, deltas, *outputs)
        grad_sinks = None
        if sinks is not None and sinks.requires_grad:
            grad_sinks = sink_gradients(lse[:, :tokens], deltas[:, :tokens], sinks)
        grad_q, grad_k, grad_v, grad_qkv = to.gradients
        return grad_q, grad_k, grad_v, None, None, grad_sinks, grad_qkv, None


def _kernel_inputs(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """All contiguous, except that the values' rows may lie apart, as they do in the fused projection's output."""
    if not v[0].is_contiguous():
        v = v.contiguous()
    return q.contiguous(), k.contiguous(), v


def _empty_lse(q: torch.Tensor) -> torch.Tensor:
    """[heads, at least tokens]. A width of 16n keeps Triton from compiling a variant for odd token counts."""
    tokens, heads, _ = q.shape
    return q.new_empty(heads, -(-tokens // 16) * 16, dtype=torch.float32)


def tile_settings(tuned: Tuned, q: torch.Tensor) -> dict[str, int]:
    """A kernel's `tuned` settings, or smaller tiles where the GPU, or the queries' type or width, needs them."""
    is_wide = q.shape[2] > WIDEST_TUNED
    if not has_memory(q.device, MEDIUM_MEMORY):
        return SMALL_WIDE if is_wide else SMALL
    if q.dtype == torch.float32:
        return WIDE_FLOAT32 if is_wide else FLOAT32
    if is_wide:
        return tuned.wide if has_memory(q.device, HUGE_MEMORY) else WIDE
    return tuned.usual


def key_launches(q: torch.Tensor, to: Destinations) -> list[tuple[Tuned, list[Destination]]]:
    """A large tile of wide heads has registers for only one of the two gradients, so each then gets a launch."""
    if tile_settings(TUNED_KEYS, q) is TUNED_KEYS.wide:
        return [(TUNED_KEYS, [to.keys, NOWHERE]), (TUNED_VALUES, [NOWHERE, to.values])]
    return [(TUNED_KEYS, [to.keys, to.values])]


def _launch(
    kernel: Any,
    tuned: Tuned,
    grid_heads: int,
    window: int | None,
    blocks: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    lse: torch.Tensor,
    *others: torch.Tensor | Destination | int | None,
) -> None:
    """Run one program for each of `grid_heads` heads and each tile of each block."""
    _, heads, dim = q.shape
    settings = tile_settings(tuned, q)
    if tuned.registers and settings is tuned.usual and is_hopper(q.device):
        settings = settings | {"maxnreg": tuned.registers}
    tiles = attention_blocks.BLOCK // settings["TILE"] * len(blocks)
    constants = dict(HEADS=heads, KV_HEADS=k.shape[1], DIM=dim, SCALE=dim**-0.5, WINDOW=window)
    options = constants | settings | early_launch(q.device)
    kernel[(grid_heads * tiles,)](blocks, q, k, v, lse, *others, v.stride(0), lse.stride(0), **options)


@triton.jit
def _locate_tile(
    blocks: tl.tensor, HEADS: tl.constexpr, TILE: tl.constexpr, MIRRORED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's head, its sequence's first row and length, and its tile's first position in that sequence.

    Late queries cost most, but early keys do; so keys take the table's blocks mirrored.
    """
    TILES_PER_BLOCK: tl.constexpr = BLOCK // TILE
    tile = tl.program_id(0) // HEADS
    entry = blocks + tile // TILES_PER_BLOCK * 3
    length = tl.load(entry + 1)
    block = tl.load(entry + 2)
    if MIRRORED:
        block = tl.maximum(tl.cdiv(length, BLOCK) - 1, 0) - block
    head = tl.program_id(0) % HEADS
    start = tl.load(entry).to(tl.int64)
    first = block * BLOCK + tile % TILES_PER_BLOCK * TILE
    return head, start, length, first


@triton.jit
def _pointers(base: tl.tensor, rows: tl.tensor, stride: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return base + rows[:, None].to(tl.int64) * stride + tl.arange(0, DIM)[None, :]


@triton.jit
def _load_rows(
    base: tl.tensor, first: tl.tensor, end: tl.tensor, stride: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """[ROWS, DIM], from the `first` row on. Beyond the `end` the last row repeats, which is cheaper than a mask."""
    return tl.load(_pointers(base, tl.minimum(first + tl.arange(0, ROWS), end - 1), stride, DIM))


@triton.jit
def _first_key(first_query: tl.tensor, WINDOW: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Where the first step of keys starts that the query at this position can see."""
    first_key = 0
    if WINDOW is not None:
        first_key = tl.maximum(first_query - WINDOW + 1, 0) // STEP * STEP
    return first_key


@triton.jit
def _forward(
    blocks: tl.tensor,  # [blocks, 3]
    q: tl.tensor,  # [tokens, HEADS, DIM]
    k: tl.tensor,  # [tokens, KV_HEADS, DIM]
    v: tl.tensor,  # [tokens, KV_HEADS, DIM], its rows `v_stride` apart
    lse: tl.tensor,  # out: [HEADS, lse_stride]
    output: tl.tensor,  # out: [tokens, HEADS, DIM]
    v_stride: tl.tensor,
    lse_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The output of one tile of queries, by an online softmax over their keys."""
    await_inputs()
    head, start, length, first = _locate_tile(blocks, HEADS, TILE, False)
    if first >= length:
        return
    rows = first + tl.arange(0, TILE)
    q_offset = (start * HEADS + head) * DIM
    kv_head = head // (HEADS // KV_HEADS)
    k += (start * KV_HEADS + kv_head) * DIM
    v += start * v_stride + kv_head * DIM
    queries = _load_rows(q + q_offset, first, length, HEADS * DIM, TILE, DIM)
    row_max, row_sum, acc = start_softmax(WINDOW, TILE, DIM)
    for column in range(_first_key(first, WINDOW, STEP), tl.minimum(first + TILE, length), STEP):
        columns = column + tl.arange(0, STEP)
        keys = _load_rows(k, column, length, KV_HEADS * DIM, STEP, DIM)
        values = _load_rows(v, column, length, v_stride, STEP, DIM)
        is_on_diagonal = column + STEP > first
        row_max, row_sum, acc = softmax_step(
            row_max, row_sum, acc, queries, keys, values, rows, columns, is_on_diagonal, SCALE, WINDOW
        )
    tl.store(_pointers(output + q_offset, rows, HEADS * DIM, DIM), acc / row_sum[:, None], rows[:, None] < length)
    tl.store(lse + head * lse_stride + start + rows, row_max + tl.log2(row_sum), rows < length)


@triton.jit
def _query_backward(
    blocks: tl.tensor,  # [blocks, 3]
    q: tl.tensor,  # [tokens, HEADS, DIM]
    k: tl.tensor,  # [tokens, KV_HEADS, DIM]
    v: tl.tensor,  # [tokens, KV_HEADS, DIM], its rows `v_stride` apart
    lse: tl.tensor,  # [HEADS, lse_stride]
    output: tl.tensor,  # [tokens, HEADS, DIM]
    grad_output: tl.tensor,  # [tokens, HEADS, DIM]
    deltas: tl.tensor,  # out: [HEADS, lse_stride]
    grad_q: Destination,
    v_stride: tl.tensor,
    lse_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The gradient of one tile of queries. Also leaves each row's `grad_output . output` in `deltas`, for the keys."""
    await_inputs()
    head, start, length, first = _locate_tile(blocks, HEADS, TILE, False)
    if first >= length:
        return
    rows = first + tl.arange(0, TILE)
    q_offset = (start * HEADS + head) * DIM
    kv_head = head // (HEADS // KV_HEADS)
    k += (start * KV_HEADS + kv_head) * DIM
    v += start * v_stride + kv_head * DIM
    queries = in_registers(_load_rows(q + q_offset, first, length, HEADS * DIM, TILE, DIM))
    grad_rows = _load_rows(grad_output + q_offset, first, length, HEADS * DIM, TILE, DIM)
    output_rows = _load_rows(output + q_offset, first, length, HEADS * DIM, TILE, DIM)
    delta = tl.sum(grad_rows.to(tl.float32) * output_rows.to(tl.float32), 1)
    tl.store(deltas + head * lse_stride + start + rows, delta, rows < length)
    row_lse = tl.load(lse + head * lse_stride + start + rows, rows < length, 0.0)
    acc = tl.zeros((TILE, DIM), tl.float32)
    for column in range(_first_key(first, WINDOW, STEP), tl.minimum(first + TILE, length), STEP):
        columns = column + tl.arange(0, STEP)
        keys = _load_rows(k, column, length, KV_HEADS * DIM, STEP, DIM)
        values = _load_rows(v, column, length, v_stride, STEP, DIM)
        acc = add_query_gradient(acc, queries, keys, values, grad_rows, row_lse, delta, rows, columns, SCALE, WINDOW)
    store_gradient(grad_q, acc * SCALE, start + rows, head, rows < length)


@triton.jit
def _key_backward(
    blocks: tl.tensor,  # [blocks, 3]
    q: tl.tensor,  # [tokens, HEADS, DIM]
    k: tl.tensor,  # [tokens, KV_HEADS, DIM]
    v: tl.tensor,  # [tokens, KV_HEADS, DIM], its rows `v_stride` apart
    lse: tl.tensor,  # [HEADS, lse_stride]
    grad_output: tl.tensor,  # [tokens, HEADS, DIM]
    deltas: tl.tensor,  # [HEADS, lse_stride]
    grad_k: Destination,
    grad_v: Destination,
    v_stride: tl.tensor,
    lse_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The gradients of one tile of keys and values, summed over the queries that see them in each head of the group."""
    await_inputs()
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, start, length, first = _locate_tile(blocks, KV_HEADS, TILE, True)
    if first >= length:
        return
    columns = first + tl.arange(0, TILE)
    k_offset = (start * KV_HEADS + kv_head) * DIM
    keys = in_registers(_load_rows(k + k_offset, first, length, KV_HEADS * DIM, TILE, DIM))
    values = _load_rows(v + start * v_stride + kv_head * DIM, first, length, v_stride, TILE, DIM)
    viewer_ends = tl.full((TILE,), length, tl.int32)
    if WINDOW is not None:
        viewer_ends = tl.minimum(viewer_ends, columns + WINDOW)
    acc_k = tl.zeros((TILE, DIM), tl.float32)
    acc_v = tl.zeros((TILE, DIM), tl.float32)
    for step in range(tl.cdiv(tl.max(viewer_ends) - first, STEP) * GROUP):
        head = kv_head * GROUP + step % GROUP
        row = first + step // GROUP * STEP
        rows = row + tl.arange(0, STEP)
        q_offset = (start * HEADS + head) * DIM
        queries = _load_rows(q + q_offset, row, length, HEADS * DIM, STEP, DIM)
        grad_rows = _load_rows(grad_output + q_offset, row, length, HEADS * DIM, STEP, DIM)
        row_lse = load_by_row(lse + head * lse_stride + start, row, length, STEP)
        delta = load_by_row(deltas + head * lse_stride + start, row, length, STEP)
        visible = within(rows, columns, viewer_ends)
        acc_k, acc_v = add_key_gradients(acc_k, acc_v, keys, values, queries, grad_rows, row_lse, delta, visible, SCALE)
    store_gradient(grad_v, acc_v, start + columns, kv_head, columns < length)
    store_gradient(grad_k, acc_k * SCALE, start + columns, kv_head, columns < length)
