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
    logits: torch.Tensor, normalizers: torch.Tensor, rows: torch.Tensor, factors: torch.Tensor
) -> torch.Tensor:
    """The softmax of the chosen `rows`, each times its factor. There is one normalizer for each chosen row."""
    result = logits.new_empty(len(rows), logits.shape[1])
    grid = (len(rows) * -(-logits.shape[1] // BLOCK),)
    _scaled_softmax[grid](logits, normalizers, rows, factors, result, logits.shape[1], BLOCK, num_warps=8)
    return result


@triton.jit
def _log_normalizers(logits: tl.tensor, result: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    logits += tl.program_id(0).to(tl.int64) * WIDTH
    peak, masses = tl.full((), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < WIDTH, -float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(values))
        masses = masses * tl.exp(peak - new_peak) + tl.exp(values - new_peak)
        peak = new_peak
    tl.store(result + tl.program_id(0), peak + tl.log(tl.sum(masses)))


@triton.jit
def _scaled_softmax(
    logits: tl.tensor, normalizers: tl.tensor, rows: tl.tensor, factors: tl.tensor, result: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    index, columns = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + tl.load(rows + index) * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    scaled = tl.exp(values - tl.load(normalizers + index)) * tl.load(factors + index)
    tl.store(result + index * WIDTH + columns, scaled, columns < WIDTH)
