"""The tables of `expert_routing`, made on the device. A *group* is the pairs of one expert and one run of tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels.lora_tables_triton import FIELDS, RANK_BLOCK

GROUP_BLOCK = tl.constexpr(512)
ENTRY_BLOCK = tl.constexpr(32)


def cut_groups(
    group_ends: Tensor,  # int32 [experts, runs]
    runs: Tensor,  # the tokens' `Routing.run_table`
    pairs: int,
    height: int,
    expert_rows: int,
    itemsize: int,
) -> Tensor:
    """[2, entries, FIELDS]: an entry for every `height` pairs of each group, for the shared matrix and for its own.

    The host never learns the router's choices, so there are as many entries as any choices could need.
    Spare ones have no rows and no adapter.
    """
    groups = group_ends.numel()
    entries = min(pairs, pairs // height + groups)
    tables = torch.zeros(2, entries, FIELDS.value, dtype=torch.int64, device=runs.device)
    _cut_groups[(groups,)](group_ends, runs, tables[0], tables[1], len(runs), height, expert_rows, itemsize)
    return tables


@triton.jit
def _bounds(group_ends: tl.tensor, groups: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(group_ends + groups - 1, mask & (groups > 0), 0), tl.load(group_ends + groups, mask, 0)


@triton.jit(do_not_specialize=["run_count", "height"])
def _cut_groups(
    group_ends: tl.tensor,  # [experts, run_count]
    runs: tl.tensor,  # [run_count, FIELDS]
    shared: tl.tensor,  # out: [entries, FIELDS]
    own: tl.tensor,  # out: [entries, FIELDS]
    run_count: tl.tensor,
    height: tl.tensor,
    EXPERT_ROWS: tl.constexpr,
    ITEMSIZE: tl.constexpr,
) -> None:
    """The entries of one group."""
    group = tl.program_id(0)
    start, stop = _bounds(group_ends, group, group >= 0)
    if start == stop:
        return
    earlier_entries = 0
    for first in range(0, group, GROUP_BLOCK):
        groups = first + tl.arange(0, GROUP_BLOCK)
        starts, stops = _bounds(group_ends, groups, groups < group)
        earlier_entries += tl.sum(tl.cdiv(stops - starts, height))

    run = runs + group % run_count * FIELDS
    fields = tl.arange(0, 8)[None, :]
    adapter = tl.load(run + fields, fields < FIELDS, 0)
    skipped_numbers = group // run_count * tl.load(run + 2) * (RANK_BLOCK * EXPERT_ROWS)
    shift = skipped_numbers * tl.where(fields == 3, ITEMSIZE, tl.where(fields == 4, 4, 0))
    for first in range(0, tl.cdiv(stop - start, height), ENTRY_BLOCK):
        numbers = first + tl.arange(0, ENTRY_BLOCK)[:, None]
        first_rows = start + numbers * height
        end_rows = tl.minimum(first_rows + height, stop)
        entries = tl.where(fields == 0, first_rows, tl.where(fields == 1, end_rows, adapter))
        offsets = (earlier_entries + numbers) * FIELDS + fields
        mask = (first_rows < stop) & (fields < FIELDS)
        tl.store(shared + offsets, entries, mask)
        tl.store(own + offsets, entries + shift, mask)
