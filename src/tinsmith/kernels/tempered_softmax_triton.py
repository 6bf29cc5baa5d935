"""The sweeps of `tempered_softmax`, which read each logit once and keep no float32 copy."""

import torch
import triton
import triton.language as tl

from tinsmith.kernels.softmax_triton import BLOCK
from tinsmith.kernels.tempered_softmax import LOWEST_LOGPROB


def log_normalizers(logits: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    result = logits.new_empty(len(logits), dtype=torch.float32)
    _log_normalizers[(len(logits),)](logits, scales, result, logits.shape[1], BLOCK, num_warps=8)
    return result


def entropies(logits: torch.Tensor, scales: torch.Tensor, normalizers: torch.Tensor) -> torch.Tensor:
    result = logits.new_empty(len(logits), dtype=torch.float32)
    _entropies[(len(logits),)](logits, scales, normalizers, result, logits.shape[1], BLOCK, LOWEST_LOGPROB, num_warps=8)
    return result


def softmax_term(
    logits: torch.Tensor,  # [tokens, vocab]
    rows: torch.Tensor,  # [chosen], like all that follow
    scales: torch.Tensor,
    normalizers: torch.Tensor,
    offsets: torch.Tensor,
    slopes: torch.Tensor,
) -> torch.Tensor:
    """`-scale * p * (offset + slope * log p)` for the chosen `rows`."""
    width = logits.shape[1]
    result = logits.new_empty(len(rows), width)
    by_row = torch.stack([scales, normalizers, offsets, slopes], dim=1)
    grid = (len(rows) * triton.cdiv(width, BLOCK),)
    _softmax_term[grid](logits, rows, by_row, result, width, BLOCK, LOWEST_LOGPROB, num_warps=8)
    return result


@triton.jit
def _log_normalizers(
    logits: tl.tensor,  # [tokens, WIDTH]
    scales: tl.tensor,  # [tokens]
    result: tl.tensor,  # out: [tokens]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * WIDTH
    scale = tl.load(scales + row)
    row_max = tl.full((), -float("inf"), tl.float32)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < WIDTH, -float("inf")).to(tl.float32) * scale
        new_max = tl.maximum(row_max, tl.max(values))
        sums = sums * tl.exp(row_max - new_max) + tl.exp(values - new_max)
        row_max = new_max
    tl.store(result + row, row_max + tl.log(tl.sum(sums)))


@triton.jit
def _entropies(
    logits: tl.tensor,  # [tokens, WIDTH]
    scales: tl.tensor,  # [tokens]
    normalizers: tl.tensor,  # [tokens]
    result: tl.tensor,  # out: [tokens]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LOWEST: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * WIDTH
    scale = tl.load(scales + row)
    normalizer = tl.load(normalizers + row)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logprobs = tl.load(logits + columns, columns < WIDTH, -float("inf")).to(tl.float32) * scale - normalizer
        logprobs = tl.where(logprobs < LOWEST, LOWEST, logprobs)
        sums -= tl.exp(logprobs) * logprobs
    tl.store(result + row, tl.sum(sums))


@triton.jit
def _softmax_term(
    logits: tl.tensor,  # [tokens, WIDTH]
    rows: tl.tensor,  # [chosen]
    by_row: tl.tensor,  # [chosen, 4]: scale, normalizer, offset and slope
    result: tl.tensor,  # out: [chosen, WIDTH]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LOWEST: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    index = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    scale = tl.load(by_row + 4 * index)
    normalizer = tl.load(by_row + 4 * index + 1)
    offset = tl.load(by_row + 4 * index + 2)
    slope = tl.load(by_row + 4 * index + 3)
    values = tl.load(logits + tl.load(rows + index) * WIDTH + columns, columns < WIDTH, -float("inf"))
    logprobs = values.to(tl.float32) * scale - normalizer
    logprobs = tl.where(logprobs < LOWEST, LOWEST, logprobs)
    term = -scale * tl.exp(logprobs) * (offset + slope * logprobs)
    tl.store(result + index * WIDTH + columns, term, columns < WIDTH)
