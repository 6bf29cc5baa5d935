"""Flash attention over sequences that share prefixes. It is `attention_triton` with a table from positions to rows.

Queries take their keys in steps at fixed positions and in order, so a token's output does not depend on what is shared.
The exception is a long prefix, which these kernels may leave to a `PrefixAttention`.
No program reads past its own tree, and the backward pass uses no atomics. `lse` is each row's log-sum-exp, in base 2.
The first `stem` rows have only keys and values. The queries, and all that is shaped like them, begin after those.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tinsmith.kernels.attention_gradients_triton import Destination, Rotating, destinations, store_gradient
from tinsmith.kernels.attention_steps_triton import (
    add_key_gradients,
    add_query_gradient,
    in_registers,
    load_by_row,
    softmax_step,
    start_softmax,
    within,
)
from tinsmith.kernels.attention_triton import (
    BLOCK,
    TUNED_FORWARD,
    TUNED_QUERIES,
    _empty_lse,
    _first_key,
    _kernel_inputs,
    _launch,
    _load_rows,
    _pointers,
    key_launches,
)
from tinsmith.kernels.early_launch import await_inputs
from tinsmith.kernels.exact_attention_triton import Tiles, attend_in_batch
from tinsmith.kernels.long_prefixes_cudnn import PrefixAttention
from tinsmith.kernels.long_prefixes_triton import PrefixSums, load_sums
from tinsmith.kernels.sinks import add_sinks, sink_gradients

GATHERING_FORWARD = TUNED_FORWARD._replace(usual=TUNED_FORWARD.usual | {"num_stages": 5})
GATHERING_QUERIES = TUNED_QUERIES._replace(usual=TUNED_QUERIES.usual | {"num_stages": 5})
"""Looking up the rows takes half of the stages, so only this many let a step's loads overlap the step before."""


class Tables(NamedTuple):
    """A `Forest` and its `tree_blocks` on the device, all int32; the length of its stem; and what they leave out."""

    paths: torch.Tensor
    query_blocks: torch.Tensor
    positions: torch.Tensor
    subtree_ends: torch.Tensor
    key_blocks: torch.Tensor
    viewers: torch.Tensor
    stem: int
    prefixes: PrefixAttention | None


class TreeAttention(torch.autograd.Function):
    """`tree_attention` on a GPU: one kernel forward, and backward one for the queries and one for keys and values."""

    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        tables: Tables,
        window: int | None = None,
        sinks: torch.Tensor | None = None,
        exact_tiles: Tiles | None = None,
        qkv: torch.Tensor | None = None,
        rotating: Rotating | None = None,
    ) -> torch.Tensor:
        """The last two are as for `Attention`. They go with no stem."""
        q, k, v = _kernel_inputs(q, k, v)
        rows, heads, _ = q.shape
        lse = _empty_lse(q)
        if exact_tiles is not None:
            output = attend_in_batch(q, k, v, exact_tiles, window, sinks, lse)
        else:
            output = torch.empty_like(q)
            if tables.prefixes is not None:
                tables.prefixes.forward(q, k, v, output, lse)
            arguments = tables.query_blocks, q, k, v, lse, tables.stem, tables.paths, output
            _launch(_forward, GATHERING_FORWARD, heads, window, *arguments)
            if sinks is not None:
                add_sinks(output, lse[:, :rows], sinks)
        ctx.save_for_backward(q, k, v, lse, output, sinks, qkv)
        ctx.rotating = rotating
        ctx.tables = tables
        ctx.window = window
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, lse, output, sinks, qkv = ctx.saved_tensors
        tables = ctx.tables
        grad = grad.contiguous()
        deltas = torch.empty_like(lse)
        to = destinations(q, k, qkv, ctx.rotating)
        prefix_grad_q = q  # A placeholder that no block reads, so that one kernel serves both cases.
        sums: PrefixSums | tuple[None, None, None] = None, None, None
        if tables.prefixes is not None:
            prefix_grad_q, sums = tables.prefixes.backward(q, k, v, output, lse, grad)
        by_position = tables.query_blocks, q, k, v, lse, tables.stem, tables.paths
        for_queries = *by_position, output, grad, prefix_grad_q, deltas, to.queries
        _launch(_query_backward, GATHERING_QUERIES, q.shape[1], ctx.window, *for_queries)
        by_row = tables.positions, tables.subtree_ends
        for_keys = tables.key_blocks, q, k, v, lse, tables.stem, tables.viewers, *by_row, grad, deltas, *sums
        for tuned, outputs in key_launches(q, to):
            _launch(_key_backward, tuned, k.shape[1], ctx.window, *for_keys, *outputs)
        grad_q, grad_k, grad_v, grad_qkv = to.gradients
        grad_sinks = None
        if sinks is not None and sinks.requires_grad:
            grad_sinks = sink_gradients(lse[:, : len(q)], deltas[:, : len(q)], sinks)
        return grad_q, grad_k, grad_v, None, None, grad_sinks, None, grad_qkv, None


@triton.jit
def _locate_queries(
    blocks: tl.tensor, HEADS: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's head, and its entry of the `query_table`, with its tile's first position for the block's."""
    TILES_PER_BLOCK: tl.constexpr = BLOCK // TILE
    tile = tl.program_id(0) // HEADS
    entry = blocks + tile // TILES_PER_BLOCK * 4
    first = tl.load(entry + 2) + tile % TILES_PER_BLOCK * TILE
    return tl.program_id(0) % HEADS, tl.load(entry), tl.load(entry + 1), first, tl.load(entry + 3)


@triton.jit
def _rows_at(path: tl.tensor, positions: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The rows of a sequence's tokens. Beyond its end, its last row repeats, which causality hides."""
    return tl.load(path + tl.minimum(positions, length - 1))


@triton.jit(do_not_specialize=["stem"])
def _forward(
    blocks: tl.tensor,  # [blocks, 4], from `query_table`
    q: tl.tensor,  # [rows - stem, HEADS, DIM]
    k: tl.tensor,  # [rows, KV_HEADS, DIM]
    v: tl.tensor,  # [rows, KV_HEADS, DIM], its rows `v_stride` apart
    lse: tl.tensor,  # out: [HEADS, lse_stride]
    stem: tl.tensor,
    paths: tl.tensor,  # [tokens]
    output: tl.tensor,  # out: [rows - stem, HEADS, DIM]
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
    """The output of one tile of queries, by an online softmax. It is joined with what a long prefix has left."""
    await_inputs()
    head, start, length, first, prefix = _locate_queries(blocks, HEADS, TILE)
    if first >= length:
        return
    path = paths + start
    positions = first + tl.arange(0, TILE)
    rows = _rows_at(path, positions, length) - stem
    kv_head = head // (HEADS // KV_HEADS)
    queries = tl.load(_pointers(q + head * DIM, rows, HEADS * DIM, DIM))
    row_max, row_sum, acc = start_softmax(WINDOW, TILE, DIM)
    prefix_lse = tl.load(lse + head * lse_stride + rows, prefix > 0, -float("inf"))
    row_max = tl.maximum(row_max, prefix_lse)
    for column in range(tl.maximum(_first_key(first, WINDOW, STEP), prefix), tl.minimum(first + TILE, length), STEP):
        columns = column + tl.arange(0, STEP)
        key_rows = _rows_at(path, columns, length)
        keys = tl.load(_pointers(k + kv_head * DIM, key_rows, KV_HEADS * DIM, DIM))
        values = tl.load(_pointers(v + kv_head * DIM, key_rows, v_stride, DIM))
        is_on_diagonal = column + STEP > first
        row_max, row_sum, acc = softmax_step(
            row_max, row_sum, acc, queries, keys, values, positions, columns, is_on_diagonal, SCALE, WINDOW
        )
    outputs = _pointers(output + head * DIM, rows, HEADS * DIM, DIM)
    if prefix > 0:  # Added before the loop, it would make each of the loop's products wait for the one before.
        prefix_weight = tl.exp2(prefix_lse - row_max)
        row_sum += prefix_weight
        acc += tl.load(outputs) * prefix_weight[:, None]
    is_real = positions < length
    tl.store(outputs, acc / row_sum[:, None], is_real[:, None])
    tl.store(lse + head * lse_stride + rows, row_max + tl.log2(row_sum), is_real)


@triton.jit(do_not_specialize=["stem"])
def _query_backward(
    blocks: tl.tensor,  # [blocks, 4], from `query_table`
    q: tl.tensor,  # [rows - stem, HEADS, DIM]
    k: tl.tensor,  # [rows, KV_HEADS, DIM]
    v: tl.tensor,  # [rows, KV_HEADS, DIM], its rows `v_stride` apart
    lse: tl.tensor,  # [HEADS, lse_stride]
    stem: tl.tensor,
    paths: tl.tensor,  # [tokens]
    output: tl.tensor,  # [rows - stem, HEADS, DIM]
    grad_output: tl.tensor,  # [rows - stem, HEADS, DIM]
    prefix_grad_q: tl.tensor,  # [rows - stem, HEADS, DIM]: a long prefix's part of `grad_q`
    deltas: tl.tensor,  # out: [HEADS, lse_stride]
    grad_q: Destination,  # [rows - stem, HEADS, DIM]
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
    head, start, length, first, prefix = _locate_queries(blocks, HEADS, TILE)
    if first >= length:
        return
    path = paths + start
    positions = first + tl.arange(0, TILE)
    is_real = positions < length
    rows = _rows_at(path, positions, length) - stem
    kv_head = head // (HEADS // KV_HEADS)
    queries = in_registers(tl.load(_pointers(q + head * DIM, rows, HEADS * DIM, DIM)))
    grad_rows = tl.load(_pointers(grad_output + head * DIM, rows, HEADS * DIM, DIM))
    output_rows = tl.load(_pointers(output + head * DIM, rows, HEADS * DIM, DIM))
    delta = tl.sum(grad_rows.to(tl.float32) * output_rows.to(tl.float32), 1)
    tl.store(deltas + head * lse_stride + rows, delta, is_real)
    row_lse = tl.load(lse + head * lse_stride + rows)
    acc = tl.zeros((TILE, DIM), tl.float32)
    for column in range(tl.maximum(_first_key(first, WINDOW, STEP), prefix), tl.minimum(first + TILE, length), STEP):
        columns = column + tl.arange(0, STEP)
        key_rows = _rows_at(path, columns, length)
        keys = tl.load(_pointers(k + kv_head * DIM, key_rows, KV_HEADS * DIM, DIM))
        values = tl.load(_pointers(v + kv_head * DIM, key_rows, v_stride, DIM))
        acc = add_query_gradient(
            acc, queries, keys, values, grad_rows, row_lse, delta, positions, columns, SCALE, WINDOW
        )
    acc *= SCALE
    if prefix > 0:
        acc += tl.load(_pointers(prefix_grad_q + head * DIM, rows, HEADS * DIM, DIM))
    store_gradient(grad_q, acc, rows, head, is_real)


@triton.jit(do_not_specialize=["stem"])
def _key_backward(
    blocks: tl.tensor,  # [blocks, 4], from `key_tables`
    q: tl.tensor,  # [rows - stem, HEADS, DIM]
    k: tl.tensor,  # [rows, KV_HEADS, DIM]
    v: tl.tensor,  # [rows, KV_HEADS, DIM], its rows `v_stride` apart
    lse: tl.tensor,  # [HEADS, lse_stride]
    stem: tl.tensor,
    viewers: tl.tensor,  # [entries, 2]
    positions: tl.tensor,  # [rows]
    subtree_ends: tl.tensor,  # [rows]
    grad_output: tl.tensor,  # [rows - stem, HEADS, DIM]
    deltas: tl.tensor,  # [HEADS, lse_stride]
    prefix_places: tl.tensor,  # These three are the `PrefixSums`, or None.
    key_sums: tl.tensor,
    value_sums: tl.tensor,
    grad_k: Destination,  # [rows, KV_HEADS, DIM]
    grad_v: Destination,  # likewise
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
    """The gradients of one tile of keys and values, summed over their descendants in each head of the group."""
    await_inputs()
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILES_PER_BLOCK: tl.constexpr = BLOCK // TILE
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tl.program_id(0) // KV_HEADS
    entry = blocks + tile // TILES_PER_BLOCK * 4
    first = tl.load(entry) + tile % TILES_PER_BLOCK * TILE
    end = tl.load(entry + 1)
    if first >= end:
        return
    columns = first + tl.arange(0, TILE)
    keys = in_registers(_load_rows(k + kv_head * DIM, first, end, KV_HEADS * DIM, TILE, DIM))
    values = _load_rows(v + kv_head * DIM, first, end, v_stride, TILE, DIM)
    viewer_ends = tl.load(subtree_ends + columns, columns < end, 0)
    key_positions = tl.load(positions + columns, columns < end, 0)
    acc_k = tl.zeros((TILE, DIM), tl.float32)
    acc_v = tl.zeros((TILE, DIM), tl.float32)
    for stretch in range(tl.load(entry + 2), tl.load(entry + 3)):
        start = tl.maximum(tl.load(viewers + 2 * stretch), first)
        stop = tl.minimum(tl.load(viewers + 2 * stretch + 1), tl.max(viewer_ends))
        for step in range(tl.cdiv(stop - start, STEP) * GROUP):
            head = kv_head * GROUP + step % GROUP
            row = start + step // GROUP * STEP
            rows = row + tl.arange(0, STEP)
            queries = _load_rows(q + head * DIM, row - stem, stop - stem, HEADS * DIM, STEP, DIM)
            grad_rows = _load_rows(grad_output + head * DIM, row - stem, stop - stem, HEADS * DIM, STEP, DIM)
            row_lse = load_by_row(lse + (head * lse_stride - stem), row, stop, STEP)
            delta = load_by_row(deltas + (head * lse_stride - stem), row, stop, STEP)
            visible = within(rows, columns, tl.minimum(viewer_ends, stop))
            if WINDOW is not None:
                visible &= load_by_row(positions, row, stop, STEP)[None, :] - key_positions[:, None] < WINDOW
            acc_k, acc_v = add_key_gradients(
                acc_k, acc_v, keys, values, queries, grad_rows, row_lse, delta, visible, SCALE
            )
    if prefix_places is not None:
        places = tl.load(prefix_places + columns, columns < end, -1)
        acc_v += load_sums(value_sums, places, kv_head, KV_HEADS, DIM)
    store_gradient(grad_v, acc_v, columns, kv_head, columns < end)
    acc_k *= SCALE
    if prefix_places is not None:
        acc_k += load_sums(key_sums, places, kv_head, KV_HEADS, DIM)
    store_gradient(grad_k, acc_k, columns, kv_head, columns < end)
