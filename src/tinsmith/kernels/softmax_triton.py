"""Sweeps over logits that read each number once and keep no float32 copy."""

import torch
import triton
import triton.language as tl

BLOCK = 4096


def log_normalizers(logits: torch.Tensor) -> torch.Tensor:
    result = logits.new_empty(len(logits), dtype=torch.float32)
    _log_normalizers[(len(logits),)](logits, result, logits.shape[1], BLOCK, num_warps=8)
    return result


def scaled_softmax(
    logits: torch.Tensor,
    normalizers: torch.Tensor,
    rows: torch.Tensor,
    factors: torch.Tensor,
    targets: torch.Tensor | None = None,
) -> torch.Tensor:
    """The softmax of the chosen `rows`, less 1 at each one's target, and times its factor.

    There is one normalizer for each chosen row, and one target or none.
    """
    result = logits.new_empty(len(rows), logits.shape[1])
    grid = (len(rows) * -(-logits.shape[1] // BLOCK),)
    _scaled_softmax[grid](logits, normalizers, rows, factors, targets, result, logits.shape[1], BLOCK, num_warps=8)
    return result


@triton.jit
def _log_normalizers(
    logits: tl.tensor,  # [tokens, WIDTH]
    result: tl.tensor,  # out: [tokens]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    logits += tl.program_id(0).to(tl.int64) * WIDTH
    row_max = tl.full((), -float("inf"), tl.float32)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < WIDTH, -float("inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(values))
        sums = sums * tl.exp(row_max - new_max) + tl.exp(values - new_max)
        row_max = new_max
    tl.store(result + tl.program_id(0), row_max + tl.log(tl.sum(sums)))


@triton.jit
def _scaled_softmax(
    logits: tl.tensor,  # [tokens, WIDTH]
    lse: tl.tensor,  # [chosen]
    rows: tl.tensor,  # [chosen]
    factors: tl.tensor,  # [chosen]
    targets: tl.tensor,  # [chosen], or None
    result: tl.tensor,  # out: [chosen, WIDTH]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    index = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + tl.load(rows + index) * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    probabilities = tl.exp(values - tl.load(lse + index))
    if targets is not None:
        probabilities = tl.where(columns == tl.load(targets + index).to(tl.int32), probabilities - 1, probabilities)
    tl.store(result + index * WIDTH + columns, probabilities * tl.load(factors + index), columns < WIDTH)
