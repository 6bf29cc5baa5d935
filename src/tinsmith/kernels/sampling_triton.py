"""The draws of `tinsmith.kernels.sampling` on a GPU: no sort, and one pass over the logits unless a row truncates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import sampling
from tinsmith.kernels.sampling import Draws

CUT = {"SPAN": 8192, "num_warps": 16}
WEIGH = {"BLOCKS": 8, "num_warps": 4}

BLOCK = tl.constexpr(sampling.BLOCK)
COLDEST = tl.constexpr(sampling.COLDEST)


def draw(logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    blocks, stride = triton.cdiv(vocab, sampling.BLOCK), logits.stride(0)
    cuts, logprobs = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    summary = logits.new_empty((rows, 3, blocks), dtype=torch.float32)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    bits = 16 if logits.dtype == torch.bfloat16 else 32
    _find_cuts[(rows,)](logits, stride, draws.temperature, draws.top_k, draws.top_p, cuts, vocab, bits, **CUT)
    _weigh_blocks[rows, triton.cdiv(blocks, WEIGH["BLOCKS"])](
        logits, stride, draws.temperature, cuts, summary, vocab, blocks, **WEIGH
    )
    _pick[(rows,)](
        logits, stride, draws.temperature, draws.keys, cuts, summary, tokens, logprobs,
        vocab, blocks, triton.next_power_of_2(blocks),
    )  # fmt: skip
    return tokens, logprobs


@triton.jit
def _load(logits: tl.tensor, columns: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(logits + columns, mask=columns < VOCAB, other=float("-inf")).to(tl.float32)


@triton.jit
def _inverse(temperature: tl.tensor) -> tl.tensor:
    return tl.where(temperature == 0, 1.0, 1 / tl.minimum(tl.maximum(temperature, COLDEST), 1 / COLDEST))


@triton.jit
def _gumbel(key: tl.tensor, counters: tl.tensor) -> tl.tensor:
    bits = key.to(tl.uint64, bitcast=True) + (counters + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    uniform = (((bits ^ (bits >> 31)) >> 41).to(tl.float32) + 0.5) * (1 / 8388608)
    return -tl.log(-tl.log(uniform))


@triton.jit
def _float_of_rank(rank: tl.tensor) -> tl.tensor:
    """The float32 at a place from 0 to 2**32 - 1 in the order of all floats."""
    return tl.where(rank >= 1 << 31, rank - (1 << 31), ~rank).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _measure(
    logits: tl.tensor, cut: tl.tensor, peak: tl.tensor, scale: tl.tensor, BY_MASS: tl.constexpr, VOCAB: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The number, or the mass, of the logits from `cut` up."""
    sums = tl.zeros([SPAN], tl.float32)
    for first in range(0, VOCAB, SPAN):
        values = _load(logits, first + tl.arange(0, SPAN), VOCAB)
        if BY_MASS:
            sums += tl.where(values >= cut, tl.exp((values - peak) * scale), 0.0)
        else:
            sums += tl.where(values >= cut, 1.0, 0.0)
    return tl.sum(sums, axis=0)


@triton.jit
def _highest_cut(
    logits: tl.tensor, wanted: tl.tensor, peak: tl.tensor, scale: tl.tensor, BY_MASS: tl.constexpr, VOCAB: tl.constexpr,
    BITS: tl.constexpr, SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest cut that keeps `wanted`, found bit by bit. bfloat16 logits differ in their first 16 bits only."""
    rank, bit = tl.full([], 0, tl.int64), tl.full([], 1 << 31, tl.int64)
    for _ in range(BITS):
        kept = _measure(logits, _float_of_rank(rank + bit), peak, scale, BY_MASS, VOCAB, SPAN)
        rank = tl.where(kept >= wanted, rank + bit, rank)
        bit = bit >> 1
    return _float_of_rank(rank)


@triton.jit
def _find_cuts(
    logits: tl.tensor, stride: tl.tensor, temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor,
    cuts: tl.tensor, VOCAB: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    temperature, top_k, top_p = tl.load(temperatures + row), tl.load(top_ks + row), tl.load(top_ps + row)
    cut = tl.full([], float("-inf"), tl.float32)
    if (temperature > 0) & (top_k > 0) & (top_k < VOCAB):
        cut = _highest_cut(logits, top_k.to(tl.float32), 0.0, 0.0, False, VOCAB, BITS, SPAN)
    if (temperature > 0) & (top_p < 1):
        peaks = tl.full([SPAN], float("-inf"), tl.float32)
        for first in range(0, VOCAB, SPAN):
            peaks = tl.maximum(peaks, _load(logits, first + tl.arange(0, SPAN), VOCAB))
        peak, scale = tl.max(peaks, axis=0), _inverse(temperature)
        # The likeliest token has mass 1, and always stays.
        wanted = tl.maximum(top_p * _measure(logits, cut, peak, scale, True, VOCAB, SPAN), 0.5)
        cut = tl.maximum(cut, _highest_cut(logits, wanted, peak, scale, True, VOCAB, BITS, SPAN))
    tl.store(cuts + row, cut)


@triton.jit
def _weigh_blocks(
    logits: tl.tensor, stride: tl.tensor, temperatures: tl.tensor, cuts: tl.tensor, summary: tl.tensor,
    VOCAB: tl.constexpr, COUNT: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Each block's largest logit and, relative to that, its whole mass and the mass that the cut keeps."""
    row, blocks = tl.program_id(0), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    values = _load(logits + row.to(tl.int64) * stride, blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], VOCAB)
    peaks = tl.maximum(tl.max(values, axis=1), -1e38)
    mass = tl.exp((values - peaks[:, None]) * _inverse(tl.load(temperatures + row)))
    kept = tl.where(values < tl.load(cuts + row), 0.0, mass)
    summary += row * 3 * COUNT + blocks
    tl.store(summary, peaks, mask=blocks < COUNT)
    tl.store(summary + COUNT, tl.sum(mass, axis=1), mask=blocks < COUNT)
    tl.store(summary + 2 * COUNT, tl.sum(kept, axis=1), mask=blocks < COUNT)


@triton.jit
def _pick(
    logits: tl.tensor, stride: tl.tensor, temperatures: tl.tensor, keys: tl.tensor, cuts: tl.tensor, summary: tl.tensor,
    tokens: tl.tensor, logprobs: tl.tensor, VOCAB: tl.constexpr, COUNT: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    row, blocks = tl.program_id(0), tl.arange(0, BLOCKS)
    logits += row.to(tl.int64) * stride
    temperature, key = tl.load(temperatures + row), tl.load(keys + row)
    summary += row * 3 * COUNT + blocks
    peaks = tl.load(summary, mask=blocks < COUNT, other=float("-inf"))
    mass = tl.load(summary + COUNT, mask=blocks < COUNT, other=0.0)
    kept = tl.load(summary + 2 * COUNT, mask=blocks < COUNT, other=0.0)
    peak, scale = tl.max(peaks, axis=0), _inverse(temperature)
    log_total = tl.log(tl.sum(mass * tl.exp((peaks - peak) * scale), axis=0))

    scores = (peaks - peak) * scale + tl.log(kept) + _gumbel(key, blocks)
    first = tl.argmax(tl.where(temperature == 0, peaks, scores), axis=0) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    values = _load(logits, columns, VOCAB)
    noisy = (values - peak) * scale + _gumbel(key, COUNT + columns)
    noisy = tl.where(values < tl.load(cuts + row), float("-inf"), noisy)
    token = tl.minimum(first + tl.argmax(tl.where(temperature == 0, values, noisy), axis=0), VOCAB - 1)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, (tl.load(logits + token).to(tl.float32) - peak) * scale - log_total)
