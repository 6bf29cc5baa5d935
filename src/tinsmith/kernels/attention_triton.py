"""Flash attention over packed sequences, driven by a table of blocks, so that no length is ever compiled in.

No program reads past its own sequence, and the backward pass uses no atomics.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from tinsmith.kernels import attention

BLOCK = tl.constexpr(attention.BLOCK)
LOG2_E = tl.constexpr(math.log2(math.e))
# A program keeps OWN tokens in registers and walks over the others STEP at a time.
FORWARD = dict(OWN=64, STEP=64, num_warps=4, num_stages=3)
QUERY_BACKWARD = dict(OWN=64, STEP=32, num_warps=4, num_stages=4)
KEY_BACKWARD = dict(OWN=64, STEP=32, num_warps=4, num_stages=3)
FLOAT32 = dict(OWN=32, STEP=32, num_warps=4, num_stages=1)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, blocks: torch.Tensor, window: int | None = None
    ) -> torch.Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v if v[0].is_contiguous() else v.contiguous()
        output = torch.empty_like(q)
        # A width of 16n keeps Triton from compiling a variant for odd token counts.
        log_sums = q.new_empty(q.shape[1], -(-len(q) // 16) * 16, dtype=torch.float32)
        _launch(_forward, FORWARD, q.shape[1], window, blocks, q, k, v, log_sums, output)
        ctx.save_for_backward(blocks, q, k, v, log_sums, output)
        ctx.window = window
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        blocks, q, k, v, log_sums, output = ctx.saved_tensors
        grad, deltas = grad.contiguous(), torch.empty_like(log_sums)
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.empty_like(k), torch.empty_like(k)
        _launch(
            _query_backward,
            QUERY_BACKWARD,
            q.shape[1],
            ctx.window,
            blocks,
            q,
            k,
            v,
            log_sums,
            output,
            grad,
            deltas,
            grad_q,
        )
        _launch(
            _key_backward, KEY_BACKWARD, k.shape[1], ctx.window, blocks, q, k, v, log_sums, grad, deltas, grad_k, grad_v
        )
        return grad_q, grad_k, grad_v, None, None


def _launch(
    kernel: Any, settings: dict[str, int], heads: int, window: int | None, blocks: torch.Tensor, *tensors: torch.Tensor
) -> None:
    q, k, v, log_sums = tensors[:4]
    if q.dtype == torch.float32:
        settings = FLOAT32
    grid = (heads * attention.BLOCK // settings["OWN"] * len(blocks),)
    sizes = q.shape[1], k.shape[1], q.shape[2], q.shape[2] ** -0.5
    kernel[grid](blocks, *tensors, v.stride(0), log_sums.stride(0), *sizes, WINDOW=window, **settings)


@triton.jit
def _place(
    blocks: tl.tensor, HEADS: tl.constexpr, OWN: tl.constexpr, MIRRORED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's head, its sequence's first row and length, and its own first position.

    Late queries cost most, but early keys do; so keys take the table's blocks mirrored.
    """
    PARTS: tl.constexpr = BLOCK // OWN
    piece = tl.program_id(0) // HEADS
    entry = blocks + piece // PARTS * 3
    length, block = tl.load(entry + 1), tl.load(entry + 2)
    if MIRRORED:
        block = tl.maximum(tl.cdiv(length, BLOCK) - 1, 0) - block
    return tl.program_id(0) % HEADS, tl.load(entry).to(tl.int64), length, block * BLOCK + piece % PARTS * OWN


@triton.jit
def _cells(base: tl.tensor, rows: tl.tensor, stride: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return base + rows[:, None] * stride + tl.arange(0, DIM)[None, :]


@triton.jit
def _rows(base: tl.tensor, rows: tl.tensor, stride: tl.tensor, length: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(_cells(base, rows, stride, DIM), rows[:, None] < length, 0.0)


@triton.jit
def _first_key(first_query: tl.tensor, WINDOW: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Where the first block of keys starts that the query at this position can see."""
    first_key = 0
    if WINDOW is not None:
        first_key = tl.maximum(first_query - WINDOW + 1, 0) // STEP * STEP
    return first_key


@triton.jit
def _forward(
    blocks: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, log_sums: tl.tensor, output: tl.tensor,
    v_stride: tl.tensor, sums_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    head, start, length, first = _place(blocks, HEADS, OWN, False)
    if first >= length:
        return
    rows, own, kv_head = first + tl.arange(0, OWN), (start * HEADS + head) * DIM, head // (HEADS // KV_HEADS)
    k += (start * KV_HEADS + kv_head) * DIM
    v += start * v_stride + kv_head * DIM
    queries = _rows(q + own, rows, HEADS * DIM, length, DIM)
    peak, mass = tl.full((OWN,), -float("inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    if WINDOW is not None:
        # The window may hide a row's whole first block of keys, and -inf minus -inf is NaN.
        peak = tl.full((OWN,), -1e30, tl.float32)
    total = tl.zeros((OWN, DIM), tl.float32)
    for column in range(_first_key(first, WINDOW, STEP), tl.minimum(first + OWN, length), STEP):
        columns = column + tl.arange(0, STEP)
        keys, values = _rows(k, columns, KV_HEADS * DIM, length, DIM), _rows(v, columns, v_stride, length, DIM)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if column + STEP > first:
            scores = tl.where(columns[None, :] <= rows[:, None], scores, -float("inf"))
        if WINDOW is not None:
            scores = tl.where(rows[:, None] - columns[None, :] < WINDOW, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * LOG2_E))
        weights, decay = tl.exp2(scores * (SCALE * LOG2_E) - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
    tl.store(_cells(output + own, rows, HEADS * DIM, DIM), total / mass[:, None], rows[:, None] < length)
    tl.store(log_sums + head * sums_stride + start + rows, peak + tl.log2(mass), rows < length)


@triton.jit
def _query_backward(
    blocks: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, log_sums: tl.tensor, output: tl.tensor,
    grad: tl.tensor, deltas: tl.tensor, grad_q: tl.tensor, v_stride: tl.tensor, sums_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Also leaves each row's `grad . output` in `deltas`, for the keys' pass."""
    head, start, length, first = _place(blocks, HEADS, OWN, False)
    if first >= length:
        return
    rows, own, kv_head = first + tl.arange(0, OWN), (start * HEADS + head) * DIM, head // (HEADS // KV_HEADS)
    k += (start * KV_HEADS + kv_head) * DIM
    v += start * v_stride + kv_head * DIM
    queries, passed = _rows(q + own, rows, HEADS * DIM, length, DIM), _rows(grad + own, rows, HEADS * DIM, length, DIM)
    delta = tl.sum(passed.to(tl.float32) * _rows(output + own, rows, HEADS * DIM, length, DIM).to(tl.float32), 1)
    tl.store(deltas + head * sums_stride + start + rows, delta, rows < length)
    log_sum = tl.load(log_sums + head * sums_stride + start + rows, rows < length, 0.0)
    total = tl.zeros((OWN, DIM), tl.float32)
    for column in range(_first_key(first, WINDOW, STEP), tl.minimum(first + OWN, length), STEP):
        columns = column + tl.arange(0, STEP)
        keys, values = _rows(k, columns, KV_HEADS * DIM, length, DIM), _rows(v, columns, v_stride, length, DIM)
        weights = tl.exp2(tl.dot(queries, tl.trans(keys), input_precision="ieee") * (SCALE * LOG2_E) - log_sum[:, None])
        weights = tl.where(columns[None, :] <= rows[:, None], weights, 0.0)
        if WINDOW is not None:
            weights = tl.where(rows[:, None] - columns[None, :] < WINDOW, weights, 0.0)
        grad_scores = weights * (tl.dot(passed, tl.trans(values), input_precision="ieee") - delta[:, None])
        total = tl.dot(grad_scores.to(keys.dtype), keys, total, input_precision="ieee")
    tl.store(_cells(grad_q + own, rows, HEADS * DIM, DIM), total * SCALE, rows[:, None] < length)


@triton.jit
def _key_backward(
    blocks: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, log_sums: tl.tensor, grad: tl.tensor,
    deltas: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor, v_stride: tl.tensor, sums_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, start, length, first = _place(blocks, KV_HEADS, OWN, True)
    if first >= length:
        return
    columns, own = first + tl.arange(0, OWN), (start * KV_HEADS + kv_head) * DIM
    keys = _rows(k + own, columns, KV_HEADS * DIM, length, DIM)
    values = _rows(v + start * v_stride + kv_head * DIM, columns, v_stride, length, DIM)
    total_k, total_v = tl.zeros((OWN, DIM), tl.float32), tl.zeros((OWN, DIM), tl.float32)
    query_count = length - first
    if WINDOW is not None:
        query_count = tl.minimum(query_count, OWN + WINDOW - 1)
    for step in range(tl.cdiv(query_count, STEP) * GROUP):
        head, rows = kv_head * GROUP + step % GROUP, first + step // GROUP * STEP + tl.arange(0, STEP)
        queries = _rows(q + (start * HEADS + head) * DIM, rows, HEADS * DIM, length, DIM)
        passed = _rows(grad + (start * HEADS + head) * DIM, rows, HEADS * DIM, length, DIM)
        log_sum = tl.load(log_sums + head * sums_stride + start + rows, rows < length, 0.0)
        delta = tl.load(deltas + head * sums_stride + start + rows, rows < length, 0.0)
        weights = tl.exp2(tl.dot(keys, tl.trans(queries), input_precision="ieee") * (SCALE * LOG2_E) - log_sum[None, :])
        weights = tl.where(columns[:, None] <= rows[None, :], weights, 0.0)
        if WINDOW is not None:
            weights = tl.where(rows[None, :] - columns[:, None] < WINDOW, weights, 0.0)
        total_v = tl.dot(weights.to(keys.dtype), passed, total_v, input_precision="ieee")
        grad_scores = weights * (tl.dot(values, tl.trans(passed), input_precision="ieee") - delta[None, :])
        total_k = tl.dot(grad_scores.to(keys.dtype), queries, total_k, input_precision="ieee")
    tl.store(_cells(grad_k + own, columns, KV_HEADS * DIM, DIM), total_k * SCALE, columns[:, None] < length)
    tl.store(_cells(grad_v + own, columns, KV_HEADS * DIM, DIM), total_v, columns[:, None] < length)
