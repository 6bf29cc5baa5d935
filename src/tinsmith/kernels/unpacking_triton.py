"""Unpacking in one launch. Levels come from a table, so one kernel serves every format, also on a GPU without FP8."""

import torch
import triton
import triton.language as tl

TILE = 8192
"""The weights that one program unpacks."""
WARPS = 8


def unpack(
    output: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    levels: torch.Tensor,
    powers_of_two: torch.Tensor,
    ends: torch.Tensor | None,
) -> None:
    """All tensors are contiguous, so a matrix is just a run of groups."""
    matrices = 1 if ends is None else len(ends)
    groups = scales.numel() // matrices
    group_size = output.shape[-1] // scales.shape[-1]
    tile_groups = TILE // group_size
    _unpack[(triton.cdiv(groups, tile_groups), matrices)](
        output,
        codes,
        scales,
        levels,
        powers_of_two,
        ends,
        groups,
        GROUP_SIZE=group_size,
        CODES_PER_BYTE=levels.shape[1],
        GROUPS=tile_groups,
        num_warps=WARPS,
    )


@triton.jit
def _unpack(
    output: tl.tensor,  # out: [matrices, groups, GROUP_SIZE]
    codes: tl.tensor,  # [matrices, groups, GROUP_SIZE / CODES_PER_BYTE]
    scales: tl.tensor,  # [matrices, groups], as float32 or as exponents
    levels: tl.tensor,  # [256, CODES_PER_BYTE]
    powers_of_two: tl.tensor,  # [256]
    ends: tl.tensor,  # [matrices], or None for a matrix that is always needed
    groups: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    CODES_PER_BYTE: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    GROUP_BYTES: tl.constexpr = GROUP_SIZE // CODES_PER_BYTE
    matrix = tl.program_id(1)
    pairs = 1
    if ends is not None:
        pairs = tl.load(ends + matrix) - tl.load(ends + matrix - 1, matrix > 0, 0)
    if pairs > 0:
        within = (tl.program_id(0) * GROUPS + tl.arange(0, GROUPS))[:, None]
        mask = within < groups
        group = matrix.to(tl.int64) * groups + within
        scale = tl.load(scales + group, mask, 0)
        if scales.dtype.element_ty == tl.uint8:
            scale = tl.load(powers_of_two + scale.to(tl.int32))
        byte = tl.load(codes + group * GROUP_BYTES + tl.arange(0, GROUP_BYTES)[None, :], mask, 0).to(tl.int32)
        if CODES_PER_BYTE == 1:
            level = tl.load(levels + byte)
        else:
            # The first 16 entries begin with the 16 levels. They lie close together, which makes the loads cheap.
            level = tl.interleave(tl.load(levels + 2 * (byte & 15)), tl.load(levels + 2 * (byte >> 4)))
        tl.store(output + group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :], level * scale, mask)
