"""The two products of a module's output gradient with LoRA's B, in one trip through that gradient.

B's own gradient sums over rows, and that of the low-rank activations over columns. So a program that walks down some
columns finishes the first, and leaves a term of the second for another kernel to add up.
"""

import torch
import triton
import triton.language as tl

from tinsmith.kernels.early_launch import await_inputs, early_launch
from tinsmith.kernels.lora_tables_triton import FIELDS, RANK_BLOCK, band_of, read_entry, scale_of, slice_ends, slice_of
from tinsmith.kernels.routing import SMALL_BATCH, Routing, Site
from tinsmith.kernels.tiles import LARGE_MEMORY, has_memory

NARROWEST = 4096
"""A narrower gradient is read twice in less time."""
TUNED = dict(ROWS=64, COLUMNS=256, num_warps=8, num_stages=3)
FLOAT32 = dict(ROWS=32, COLUMNS=128, num_warps=4, num_stages=2)
ADD_TERMS = dict(ROWS=8, TERMS=8)


def takes(grad: torch.Tensor) -> bool:
    """Whether these kernels are the ones for a gradient."""
    rows, width = grad.shape
    return rows > SMALL_BATCH and width >= NARROWEST and has_memory(grad.device, LARGE_MEMORY)


def through_b(grad: torch.Tensor, low: torch.Tensor, site: Site, routing: Routing) -> torch.Tensor:
    """Add to the gradient of each B, and return that of `low`."""
    rows, slices, low_rank = low.shape
    settings = (FLOAT32 if grad.dtype == torch.float32 else TUNED) | early_launch(grad.device)
    counts = [triton.cdiv(width, settings["COLUMNS"]) for width in site.outputs]
    terms = low.new_empty(rows, sum(counts), low_rank)
    sizes = slices, low_rank, *slice_ends(counts)
    _through_b[sum(counts), len(routing.spans)](
        routing.spans, grad, low, terms, *sizes, site.first_up_row, *slice_ends(site.outputs), **settings
    )
    return add_terms(terms, counts)


def add_terms(terms: torch.Tensor, counts: list[int]) -> torch.Tensor:
    """From [rows, terms, rank] to [rows, slices, rank], where each slice has the next of the `counts` of terms."""
    rows, _, rank = terms.shape
    sums = terms.new_empty(rows, len(counts), rank)
    grid = (triton.cdiv(rows, ADD_TERMS["ROWS"]), len(counts), rank // RANK_BLOCK.value)
    settings = ADD_TERMS | early_launch(sums.device)
    _add_terms[grid](terms, sums, len(counts), rank, *slice_ends(counts), rows, **settings)
    return sums


@triton.jit(do_not_specialize=["slices", "terms0", "terms1", "terms2", "first_row"])
def _through_b(
    table: tl.tensor,  # [spans, FIELDS]
    grad: tl.tensor,  # [rows, end2]
    low: tl.tensor,  # [rows, slices, low_rank]
    terms: tl.tensor,  # out: [rows, terms2, low_rank]
    slices: tl.tensor,
    low_rank: tl.tensor,
    terms0: tl.tensor,  # Where each slice's terms end.
    terms1: tl.tensor,
    terms2: tl.tensor,
    first_row: tl.tensor,
    end0: tl.tensor,  # Where its columns end.
    end1: tl.tensor,
    end2: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """For some columns of one span: B's gradient += grad.T @ low, and term = scale * grad @ B"""
    await_inputs()
    term = tl.program_id(0)
    index = (term >= terms0).to(tl.int32) + (term >= terms1).to(tl.int32)
    first_term, _ = slice_of(index, terms0, terms1, terms2)
    start, size = slice_of(index, end0, end1, end2)
    columns = start + (term - first_term) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = columns < start + size
    entry = table + tl.program_id(1) * FIELDS
    first, end, rank = read_entry(entry)
    band = band_of(entry + 3, grad.dtype.element_ty, first_row, rank)
    gradient = band_of(entry + 4, tl.float32, first_row, rank)
    scale = scale_of(entry)
    for block in range(0, rank, RANK_BLOCK):
        ranks = (block + tl.arange(0, RANK_BLOCK))[None, :]
        up = tl.load(band + columns[:, None] * rank + ranks, is_column[:, None], 0.0)
        acc = tl.zeros((COLUMNS, RANK_BLOCK), tl.float32)
        for row in range(first, end, ROWS):
            rows = (row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            wide = tl.load(grad + rows * end2 + columns[None, :], (rows < end) & is_column[None, :], 0.0)
            own_low = tl.load(low + (rows * slices + index) * low_rank + ranks, rows < end, 0.0)
            own_term = tl.dot(wide, up, input_precision="ieee") * scale
            acc = tl.dot(tl.trans(wide), own_low, acc, input_precision="ieee")
            tl.store(terms + (rows * terms2 + term) * low_rank + ranks, own_term, rows < end)
        tl.atomic_add(gradient + columns[:, None] * rank + ranks, acc, is_column[:, None], sem="relaxed")


@triton.jit(do_not_specialize=["slices", "terms0", "terms1", "terms2", "row_count"])
def _add_terms(
    terms: tl.tensor,  # [row_count, terms2, low_rank]
    sums: tl.tensor,  # out: [row_count, slices, low_rank]
    slices: tl.tensor,
    low_rank: tl.tensor,
    terms0: tl.tensor,
    terms1: tl.tensor,
    terms2: tl.tensor,
    row_count: tl.tensor,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """What lies beyond a row's own rank was never written. Nor is its sum ever read."""
    await_inputs()
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    index = tl.program_id(1)
    ranks = (tl.program_id(2) * RANK_BLOCK + tl.arange(0, RANK_BLOCK))[None, :]
    start, count = slice_of(index, terms0, terms1, terms2)
    total = tl.zeros((ROWS, RANK_BLOCK), tl.float32)
    for first in range(0, count, TERMS):
        for offset in tl.static_range(TERMS):
            mask = (rows < row_count) & (first + offset < count)
            total += tl.load(terms + (rows * terms2 + start + first + offset) * low_rank + ranks, mask, 0.0)
    tl.store(sums + (rows * slices + index) * low_rank + ranks, total, rows < row_count)
