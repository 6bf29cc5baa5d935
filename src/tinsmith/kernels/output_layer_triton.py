"""The output layer and its softmax in one kernel, for narrow models, whose logits take long to move.

A softmax is usually shifted by each row's largest logit, which is known only when all of them are. Here the shift is
a guess, so that each tile can be exponentiated at once. Float32 and bfloat16 have the range to absorb a rough one.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq
from triton.tools.tensor_descriptor import TensorDescriptor

from tinsmith.kernels import exact, lora_triton
from tinsmith.kernels.early_launch import HOPPER
from tinsmith.kernels.pointwise_triton import LOG2_E
from tinsmith.kernels.routing import RANK_BLOCK, Routing, Site
from tinsmith.kernels.tiles import BULK_ALIGNMENT, HUGE_MEMORY, copies_in_bulk, has_memory

ROWS = 128
COLUMNS = 128
STEP = 64
LAUNCH = dict(num_warps=4, num_stages=3)
WIDEST = 2048
"""With a larger hidden size, cuBLAS's faster product gains what its further kernels lose."""
FEWEST_ROWS = 512
"""For each run, in the mean. A run is a launch of its own, which reads all the weights."""
TO_UPPER_HALF = tl.constexpr("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;")
"""Puts a bfloat16 into a register's upper half, where it reads as a float32."""


class ShiftedLogits(NamedTuple):
    """What is left of some rows' logits, each less its row's shift."""

    chosen: Tensor
    """float32 [rows]: the targets'."""
    totals: Tensor
    """float32 [rows]: the sums of their exponentials."""
    exponentials: Tensor | None
    """[rows, vocabulary], if they are kept."""
    low: Tensor
    """The low-rank activations, as `lora_forward` gives them."""


def takes(rows: int, runs: int, weight: Tensor) -> bool:
    """Whether this kernel is the way for rows that make so many runs. It does not round as a decode step does."""
    return rows >= runs * FEWEST_ROWS and not exact.ENABLED and suits(weight)


def suits(weight: Tensor) -> bool:
    """Whether an output layer is narrow, and its GPU can copy tiles of it and of its logits in bulk."""
    vocabulary, inputs = weight.shape
    if weight.dtype != torch.bfloat16 or inputs > WIDEST:
        return False
    logits_are_aligned = vocabulary * weight.itemsize % BULK_ALIGNMENT == 0
    return logits_are_aligned and copies_in_bulk(weight) and has_memory(weight.device, HUGE_MEMORY)


def shifted_logits(
    hidden: Tensor, weight: Tensor, site: Site, routing: Routing, targets: Tensor, shifts: Tensor, keep: bool
) -> ShiftedLogits:
    """There is one of the `targets` and one of the float32 `shifts` for each row."""
    rows, inputs = hidden.shape
    vocabulary = len(weight)
    low = hidden.new_empty(rows, 1, routing.rank)
    if routing.rank:
        lora_triton.shrink(hidden, low, site, routing, shared=True)
    column_tiles = triton.cdiv(vocabulary, COLUMNS)
    chosen = torch.empty_like(shifts)
    sums = shifts.new_empty(column_tiles, rows)
    exponentials = hidden.new_empty(rows, vocabulary) if keep else None

    in_tiles = TensorDescriptor.from_tensor
    for adapter, run in routing.runs:
        base_tiles = in_tiles(hidden[run], [ROWS, STEP]), in_tiles(weight, [COLUMNS, STEP])
        low_tiles = b_tiles = None
        rank = 0
        if adapter is not None:
            low_tiles = in_tiles(low[run, 0], [ROWS, RANK_BLOCK])
            b_tiles = in_tiles(adapter.matrix[site.up(0)], [COLUMNS, RANK_BLOCK])
            rank = adapter.matrix.shape[1]
        output_tiles = None if exponentials is None else in_tiles(exponentials[run], [ROWS, COLUMNS])
        tensors = *base_tiles, low_tiles, b_tiles, targets, shifts, chosen, sums, output_tiles
        grid = triton.cdiv(run.stop - run.start, ROWS), column_tiles
        _exponentiate[grid](*tensors, run.start, run.stop, rows, rank, inputs, vocabulary, **LAUNCH)
    return ShiftedLogits(chosen, sums.sum(dim=0), exponentials, low)


@triton.jit
def rounded(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Float32 values, rounded as if stored in this type. A plain conversion competes with the exponentials' unit."""
    if cuda_capability_geq(HOPPER) and dtype == tl.bfloat16:
        values = tl.inline_asm_elementwise(TO_UPPER_HALF, "=r,r", [values], tl.float32, is_pure=True, pack=1)
    else:
        values = values.to(dtype).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["start", "stop", "row_count"])
def _exponentiate(
    hidden: tl.tensor,  # These four are tensor descriptors. `hidden` and `low` have only the run's rows.
    weight: tl.tensor,
    low: tl.tensor,  # or None
    b: tl.tensor,  # or None
    targets: tl.tensor,  # [row_count]
    shifts: tl.tensor,  # [row_count]
    chosen: tl.tensor,  # out: [row_count]
    sums: tl.tensor,  # out: [column tiles, row_count]
    exponentials: tl.tensor,  # out: a tensor descriptor of the run's rows, or None
    start: tl.tensor,
    stop: tl.tensor,
    row_count: tl.tensor,
    rank: tl.tensor,
    INPUTS: tl.constexpr,
    VOCABULARY: tl.constexpr,
) -> None:
    """One tile of the logits of the run from `start` to `stop`. They are rounded as the sampler's are."""
    ROWS: tl.constexpr = hidden.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[0]
    row = tl.program_id(0) * ROWS
    column = tl.program_id(1) * COLUMNS
    rows = start + row + tl.arange(0, ROWS)
    columns = column + tl.arange(0, COLUMNS)[None, :]
    is_row = rows < stop
    shift = tl.load(shifts + rows, is_row, float("inf"))
    target = tl.load(targets + rows, is_row, -1).to(tl.int32)

    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, INPUTS, hidden.block_shape[1]):
        acc = tl.dot(hidden.load([row, done]), weight.load([column, done]).T, acc, input_precision="ieee")
    if low is not None:
        for done in tl.range(0, rank, low.block_shape[1], num_stages=1):
            acc = tl.dot(low.load([row, done]), b.load([column, done]).T, acc, input_precision="ieee")
    logits = rounded(acc, weight.dtype)

    has_target = (target >= column) & (target < column + COLUMNS)
    if tl.max(has_target.to(tl.int32)) > 0:
        tl.store(chosen + rows, tl.sum(tl.where(columns == target[:, None], logits, 0.0), 1) - shift, has_target)
    result = tl.exp2(logits * LOG2_E - shift[:, None] * LOG2_E)
    if VOCABULARY % COLUMNS:
        result = tl.where(columns < VOCABULARY, result, 0.0)
    tl.store(sums + tl.program_id(1) * row_count + rows, tl.sum(result, 1), is_row)
    if exponentials is not None:
        exponentials.store([row, column], result.to(weight.dtype))
