"""A narrow model's output layer for a decode step. One kernel adds the adapters, and weighs the logits for the draw.

Apart, each of those would take the logits through memory again, which for many rows is as slow as the product.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tinsmith.kernels import exact, lora_triton
from tinsmith.kernels.early_launch import await_inputs, early_launch
from tinsmith.kernels.lora_tables_triton import FIELDS, RANK_BLOCK, band_of, read_entry
from tinsmith.kernels.output_layer_triton import rounded, suits
from tinsmith.kernels.routing import Routing, Site
from tinsmith.kernels.sampling_common import Masses
from tinsmith.kernels.sampling_triton import weigh_tiles

COLUMNS = 128
STEP = 64
SHORT_TILE = 64
TALL_TILE = 128
LAUNCH = dict(num_warps=4, num_stages=3)
FEWEST_ROWS = 32
"""With fewer, separate kernels are faster."""
MOST_RUNS = 4
"""A program goes through all the runs, with that of the padding."""


def takes(rows: int, weight: Tensor, routing: Routing) -> bool:
    """Whether this kernel is the way for a step. It does not round as the exact mode does."""
    has_few_runs = not routing.rank or len(routing.run_table) <= MOST_RUNS
    return rows >= FEWEST_ROWS and has_few_runs and not exact.ENABLED and suits(weight)


def weighed_logits(
    hidden: Tensor, weight: Tensor, site: Site, routing: Routing, temperature: Tensor
) -> tuple[Tensor, Masses]:
    """The logits, and their masses at each row's temperature."""
    rows, inputs = hidden.shape
    vocabulary = len(weight)
    low = hidden.new_empty(rows, 1, routing.rank)
    runs = None
    if routing.rank:
        lora_triton.shrink(hidden, low, site, routing, shared=True)
        runs = routing.run_table
    height = _tile_height(rows)
    grid = triton.cdiv(rows, height), triton.cdiv(vocabulary, COLUMNS)
    logits = hidden.new_empty(rows, vocabulary)
    masses = Masses(hidden.new_empty(rows, 2, grid[1], dtype=torch.float32), COLUMNS)

    in_tiles = TensorDescriptor.from_tensor
    tiles = in_tiles(hidden, [height, STEP]), in_tiles(weight, [COLUMNS, STEP]), in_tiles(logits, [height, COLUMNS])
    sizes = rows, 0 if runs is None else len(runs), routing.rank, site.first_up_row, inputs, vocabulary
    _multiply[grid](*tiles, masses.table, temperature, runs, low, *sizes, **LAUNCH, **early_launch(low.device))
    return logits, masses


def _tile_height(rows: int) -> int:
    """Tall tiles, unless they need more padding."""
    return SHORT_TILE if triton.cdiv(rows, SHORT_TILE) % 2 else TALL_TILE


@triton.jit
def _add_adapter(
    acc: tl.tensor,  # [rows, columns]
    entry: tl.tensor,  # of the table of runs
    low: tl.tensor,  # [rows, 1]: where each row starts
    rows: tl.tensor,  # [rows, 1]
    columns: tl.tensor,  # [1, columns]
    first_b_row: tl.tensor,
) -> tl.tensor:
    """Other runs' rows multiply B by zeros. So what is not finite in B is left out, and its own rows become NaN."""
    first, end, rank = read_entry(entry)
    is_own = (first <= rows) & (rows < end)
    matrix = band_of(entry + 3, low.dtype.element_ty, first_b_row, rank)
    for block in tl.range(0, rank, RANK_BLOCK, num_stages=1):
        ranks = block + tl.arange(0, RANK_BLOCK)
        own_low = tl.load(low + ranks[None, :], is_own, 0.0)
        b = tl.load(matrix + columns * rank + ranks[:, None])
        is_finite = tl.abs(b) < float("inf")
        is_broken = tl.min(is_finite.to(tl.int32)) == 0
        own_low = tl.where(is_own & is_broken, float("nan"), own_low)
        acc = tl.dot(own_low, tl.where(is_finite, b, 0.0), acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["row_count", "run_count", "first_b_row"])
def _multiply(
    hidden: tl.tensor,  # These three are tensor descriptors.
    weight: tl.tensor,
    logits: tl.tensor,  # out
    masses: tl.tensor,  # out: [row_count, 2, column tiles]
    temperatures: tl.tensor,  # [row_count]
    runs: tl.tensor,  # [run_count, FIELDS], or None
    low: tl.tensor,  # [row_count, low_rank]
    row_count: tl.tensor,
    run_count: tl.tensor,
    low_rank: tl.tensor,
    first_b_row: tl.tensor,
    INPUTS: tl.constexpr,
    VOCABULARY: tl.constexpr,
) -> None:
    """One tile of the logits."""
    ROWS: tl.constexpr = logits.block_shape[0]
    COLUMNS: tl.constexpr = logits.block_shape[1]
    row = tl.program_id(0) * ROWS
    column = tl.program_id(1) * COLUMNS
    rows = row + tl.arange(0, ROWS)
    columns = column + tl.arange(0, COLUMNS)[None, :]
    is_row = rows < row_count

    await_inputs()
    temperature = tl.load(temperatures + rows, is_row, 1.0)
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, INPUTS, hidden.block_shape[1]):
        acc = tl.dot(hidden.load([row, done]), weight.load([column, done]).T, acc, input_precision="ieee")
    if runs is not None:
        lows = low + rows[:, None] * low_rank
        real_columns = tl.minimum(columns, VOCABULARY - 1)
        for run in range(run_count):
            acc = _add_adapter(acc, runs + run * FIELDS, lows, rows[:, None], real_columns, first_b_row)
    logits.store([row, column], acc.to(logits.dtype))

    values = rounded(acc, logits.dtype)
    if VOCABULARY % COLUMNS:
        values = tl.where(columns < VOCABULARY, values, float("-inf"))
    peak, mass = weigh_tiles(values, temperature[:, None])
    masses += rows * 2 * tl.num_programs(1) + tl.program_id(1)
    tl.store(masses, peak, is_row)
    tl.store(masses + tl.num_programs(1), mass, is_row)
