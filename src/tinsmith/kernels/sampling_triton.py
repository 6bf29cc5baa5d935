"""The draws of `tinsmith.kernels.sampling` on a GPU: no sort, and one pass over the logits unless a row truncates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import sampling_common
from tinsmith.kernels.early_launch import await_inputs, early_launch
from tinsmith.kernels.pointwise_triton import LOG2_E
from tinsmith.kernels.sampling_common import Draws

CUT = {"SPAN": 8192, "num_warps": 16}
WEIGH = {"BLOCKS": 4, "num_warps": 1}

BLOCK = tl.constexpr(sampling_common.BLOCK)
COLDEST = tl.constexpr(sampling_common.COLDEST)


def draw(logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    """Three kernels: find each row's cut for top-k and top-p, weigh the blocks, and pick a block and a token in it."""
    rows, vocab = logits.shape
    stride = logits.stride(0)
    blocks = triton.cdiv(vocab, sampling_common.BLOCK)
    bits = 16 if logits.dtype == torch.bfloat16 else 32
    cuts = logits.new_empty(rows, dtype=torch.float32)
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    summary = logits.new_empty((rows, 3, blocks), dtype=torch.float32)
    tokens = logits.new_empty(rows, dtype=torch.int32)

    _find_cuts[(rows,)](logits, stride, draws.temperature, draws.top_k, draws.top_p, cuts, vocab, bits, **CUT)
    grid = (rows, triton.cdiv(blocks, WEIGH["BLOCKS"]))
    _weigh_blocks[grid](
        logits, stride, draws.temperature, cuts, summary, vocab, blocks, **WEIGH, **early_launch(logits.device)
    )
    _pick[(rows,)](
        logits,
        stride,
        draws.temperature,
        draws.keys,
        cuts,
        summary,
        tokens,
        logprobs,
        VOCAB=vocab,
        COUNT=blocks,
        BLOCKS=triton.next_power_of_2(blocks),
        **early_launch(logits.device),
    )
    return tokens, logprobs


@triton.jit
def _load(
    logits: tl.tensor,  # [VOCAB]: one row
    columns: tl.tensor,  # any shape
    VOCAB: tl.constexpr,
) -> tl.tensor:
    return tl.load(logits + columns, mask=columns < VOCAB, other=float("-inf")).to(tl.float32)


@triton.jit
def _inverse(temperature: tl.tensor) -> tl.tensor:
    """As `inverse_temperature`."""
    return tl.where(temperature == 0, 1.0, 1 / tl.minimum(tl.maximum(temperature, COLDEST), 1 / COLDEST))


@triton.jit
def _gumbel(
    key: tl.tensor,  # int64 scalar
    counters: tl.tensor,  # any shape
) -> tl.tensor:
    """The same noise as the reference's: the bits are those of `protocol.randomness.mix`."""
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
    logits: tl.tensor,  # [VOCAB]: one row
    cut: tl.tensor,
    peak: tl.tensor,  # the row's largest logit
    scale: tl.tensor,  # the inverse temperature
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    SPAN: tl.constexpr,  # logits loaded at a time
) -> tl.tensor:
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
    logits: tl.tensor,  # [VOCAB]: one row
    wanted: tl.tensor,  # a number of tokens, or a mass
    peak: tl.tensor,
    scale: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    BITS: tl.constexpr,  # bfloat16 logits differ in their first 16 bits only
    SPAN: tl.constexpr,
) -> tl.tensor:
    """The highest cut that keeps `wanted`, found bit by bit."""
    rank = tl.full([], 0, tl.int64)
    bit = tl.full([], 1 << 31, tl.int64)
    for _ in range(BITS):
        kept = _measure(logits, _float_of_rank(rank + bit), peak, scale, BY_MASS, VOCAB, SPAN)
        rank = tl.where(kept >= wanted, rank + bit, rank)
        bit = bit >> 1
    return _float_of_rank(rank)


@triton.jit
def _find_cuts(
    logits: tl.tensor,  # [rows, VOCAB]
    stride: tl.tensor,  # between rows of logits
    temperatures: tl.tensor,  # [rows]
    top_ks: tl.tensor,  # [rows]
    top_ps: tl.tensor,  # [rows]
    cuts: tl.tensor,  # out: [rows]
    VOCAB: tl.constexpr,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """The smallest logit that one row keeps, or -inf if it keeps all."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    temperature = tl.load(temperatures + row)
    top_k = tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)
    cut = tl.full([], float("-inf"), tl.float32)
    if (temperature > 0) & (top_k > 0) & (top_k < VOCAB):
        cut = _highest_cut(logits, top_k.to(tl.float32), 0.0, 0.0, False, VOCAB, BITS, SPAN)
    if (temperature > 0) & (top_p < 1):
        peaks = tl.full([SPAN], float("-inf"), tl.float32)
        for first in range(0, VOCAB, SPAN):
            peaks = tl.maximum(peaks, _load(logits, first + tl.arange(0, SPAN), VOCAB))
        peak = tl.max(peaks, axis=0)
        scale = _inverse(temperature)
        # The likeliest token has mass 1, and always stays.
        wanted = tl.maximum(top_p * _measure(logits, cut, peak, scale, True, VOCAB, SPAN), 0.5)
        cut = tl.maximum(cut, _highest_cut(logits, wanted, peak, scale, True, VOCAB, BITS, SPAN))
    tl.store(cuts + row, cut)


@triton.jit
def _weigh_blocks(
    logits: tl.tensor,  # [rows, VOCAB]
    stride: tl.tensor,  # between rows of logits
    temperatures: tl.tensor,  # [rows]
    cuts: tl.tensor,  # [rows]
    summary: tl.tensor,  # out: [rows, 3, COUNT]
    VOCAB: tl.constexpr,
    COUNT: tl.constexpr,  # blocks in a row
    BLOCKS: tl.constexpr,  # blocks for one program
) -> None:
    """Each block's largest logit and, relative to that, its whole mass and the mass that the cut keeps."""
    await_inputs()
    row = tl.program_id(0)
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    logits += row.to(tl.int64) * stride
    columns = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = _load(logits, columns, VOCAB)
    peaks = tl.maximum(tl.max(values, axis=1), -1e38)
    mass = tl.exp2((values - peaks[:, None]) * (_inverse(tl.load(temperatures + row)) * LOG2_E))
    kept = tl.where(values < tl.load(cuts + row), 0.0, mass)
    summary += row * 3 * COUNT + blocks
    tl.store(summary, peaks, mask=blocks < COUNT)
    tl.store(summary + COUNT, tl.sum(mass, axis=1), mask=blocks < COUNT)
    tl.store(summary + 2 * COUNT, tl.sum(kept, axis=1), mask=blocks < COUNT)


@triton.jit
def _pick(
    logits: tl.tensor,  # [rows, VOCAB]
    stride: tl.tensor,  # between rows of logits
    temperatures: tl.tensor,  # [rows]
    keys: tl.tensor,  # [rows]
    cuts: tl.tensor,  # [rows]
    summary: tl.tensor,  # [rows, 3, COUNT]
    tokens: tl.tensor,  # out: [rows]
    logprobs: tl.tensor,  # out: [rows]
    VOCAB: tl.constexpr,
    COUNT: tl.constexpr,  # blocks in a row
    BLOCKS: tl.constexpr,  # COUNT, rounded up to a power of two
) -> None:
    """Draw one row's block from the summary, and then a token of that block."""
    await_inputs()
    row = tl.program_id(0)
    blocks = tl.arange(0, BLOCKS)
    logits += row.to(tl.int64) * stride
    temperature = tl.load(temperatures + row)
    key = tl.load(keys + row)
    summary += row * 3 * COUNT + blocks
    peaks = tl.load(summary, mask=blocks < COUNT, other=float("-inf"))
    mass = tl.load(summary + COUNT, mask=blocks < COUNT, other=0.0)
    kept = tl.load(summary + 2 * COUNT, mask=blocks < COUNT, other=0.0)
    peak = tl.max(peaks, axis=0)
    scale = _inverse(temperature)
    log_total = tl.log(tl.sum(mass * tl.exp((peaks - peak) * scale), axis=0))

    noisy_blocks = (peaks - peak) * scale + tl.log(kept) + _gumbel(key, blocks)
    first = tl.argmax(tl.where(temperature == 0, peaks, noisy_blocks), axis=0) * BLOCK

    columns = first + tl.arange(0, BLOCK)
    values = _load(logits, columns, VOCAB)
    noisy = (values - peak) * scale + _gumbel(key, COUNT + columns)
    noisy = tl.where(values < tl.load(cuts + row), float("-inf"), noisy)
    offset = tl.argmax(tl.where(temperature == 0, values, noisy), axis=0)
    token = tl.minimum(first + offset, VOCAB - 1)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, (tl.load(logits + token).to(tl.float32) - peak) * scale - log_total)
