"""The draws of `tinsmith.kernels.sampling` on a GPU: no sort, and one pass over the logits unless a row truncates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinsmith.kernels import sampling_common
from tinsmith.kernels.early_launch import await_inputs, early_launch
from tinsmith.kernels.pointwise_triton import LOG2_E
from tinsmith.kernels.sampling_common import Draws, Masses

CUT = {"SPAN": 8192, "num_warps": 16}
WEIGH = {"BLOCKS": 4, "num_warps": 1}

BLOCK = tl.constexpr(sampling_common.BLOCK)
COLDEST = tl.constexpr(sampling_common.COLDEST)


def draw(logits: Tensor, draws: Draws, masses: Masses | None = None) -> tuple[Tensor, Tensor]:
    """One kernel weighs the blocks, unless their `masses` are given. Another picks a block, and a token in it."""
    rows, vocab = logits.shape
    masses = masses or _weigh(logits, draws.temperature)
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    _pick[(rows,)](
        logits,
        logits.stride(0),
        *draws,
        masses.table,
        tokens,
        logprobs,
        VOCAB=vocab,
        TILE=masses.tile,
        BLOCKS=triton.next_power_of_2(triton.cdiv(vocab, sampling_common.BLOCK)),
        BITS=16 if logits.dtype == torch.bfloat16 else 32,
        **CUT,
        **early_launch(logits.device),
    )
    return tokens, logprobs


def _weigh(logits: Tensor, temperature: Tensor) -> Masses:
    rows, vocab = logits.shape
    blocks = triton.cdiv(vocab, sampling_common.BLOCK)
    table = logits.new_empty((rows, 2, blocks), dtype=torch.float32)
    grid = rows, triton.cdiv(blocks, WEIGH["BLOCKS"])
    options = WEIGH | early_launch(logits.device)
    _weigh_blocks[grid](logits, logits.stride(0), temperature, table, vocab, blocks, **options)
    return Masses(table, sampling_common.BLOCK)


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
def _find_cut(
    logits: tl.tensor,  # [VOCAB]: one row
    top_k: tl.tensor,
    top_p: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """The smallest logit that a row keeps, or -inf if it keeps all."""
    cut = tl.full([], float("-inf"), tl.float32)
    if (top_k > 0) & (top_k < VOCAB):
        cut = _highest_cut(logits, top_k.to(tl.float32), 0.0, 0.0, False, VOCAB, BITS, SPAN)
    if top_p < 1:
        # The likeliest token has mass 1, and always stays.
        wanted = tl.maximum(top_p * _measure(logits, cut, peak, scale, True, VOCAB, SPAN), 0.5)
        cut = tl.maximum(cut, _highest_cut(logits, wanted, peak, scale, True, VOCAB, BITS, SPAN))
    return cut


@triton.jit
def _kept_masses(
    logits: tl.tensor,  # [VOCAB]: one row
    cut: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """[BLOCKS]: the mass of each block's logits from `cut` up. A cut of NaN keeps all."""
    STEP: tl.constexpr = min(BLOCK, SPAN // BLOCKS)
    columns = tl.arange(0, BLOCKS)[:, None] * BLOCK + tl.arange(0, STEP)[None, :]
    sums = tl.zeros([BLOCKS, STEP], tl.float32)
    for done in range(0, BLOCK, STEP):
        values = _load(logits, done + columns, VOCAB)
        sums += tl.where(values < cut, 0.0, tl.exp((values - peak) * scale))
    return tl.sum(sums, axis=1)


@triton.jit
def weigh_tiles(
    values: tl.tensor,  # float32 [tiles, logits in each]
    temperature: tl.tensor,  # a scalar, or [tiles, 1]
) -> tuple[tl.tensor, tl.tensor]:
    """Their two entries in `Masses`."""
    peaks = tl.maximum(tl.max(values, axis=1), -1e38)
    return peaks, tl.sum(tl.exp2((values - peaks[:, None]) * (_inverse(temperature) * LOG2_E)), axis=1)


@triton.jit
def _weigh_blocks(
    logits: tl.tensor,  # [rows, VOCAB]
    stride: tl.tensor,  # between rows of logits
    temperatures: tl.tensor,  # [rows]
    table: tl.tensor,  # out: [rows, 2, COUNT]
    VOCAB: tl.constexpr,
    COUNT: tl.constexpr,  # blocks in a row
    BLOCKS: tl.constexpr,  # blocks for one program
) -> None:
    """The `Masses` of some of one row's blocks."""
    await_inputs()
    row = tl.program_id(0)
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    logits += row.to(tl.int64) * stride
    values = _load(logits, blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], VOCAB)
    peaks, masses = weigh_tiles(values, tl.load(temperatures + row))
    table += row * 2 * COUNT + blocks
    tl.store(table, peaks, mask=blocks < COUNT)
    tl.store(table + COUNT, masses, mask=blocks < COUNT)


@triton.jit
def _pick(
    logits: tl.tensor,  # [rows, VOCAB]
    stride: tl.tensor,  # between rows of logits
    keys: tl.tensor,  # These four are the `Draws`.
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    table: tl.tensor,  # [rows, 2, tiles], of the `Masses`
    tokens: tl.tensor,  # out: [rows]
    logprobs: tl.tensor,  # out: [rows]
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    BLOCKS: tl.constexpr,  # blocks in a row, rounded up to a power of two
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Draw one row's block by its mass, and then a token of that block."""
    TILES: tl.constexpr = (VOCAB + TILE - 1) // TILE
    COUNT: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    await_inputs()
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    key = tl.load(keys + row)
    temperature = tl.load(temperatures + row)
    top_k = tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)
    scale = _inverse(temperature)

    blocks = tl.arange(0, BLOCKS)
    tiles = blocks[:, None] * (BLOCK // TILE) + tl.arange(0, BLOCK // TILE)[None, :]
    table += row * 2 * TILES + tiles
    tile_peaks = tl.load(table, mask=tiles < TILES, other=float("-inf"))
    tile_masses = tl.load(table + TILES, mask=tiles < TILES, other=0.0)
    peaks = tl.max(tile_peaks, axis=1)
    peak = tl.max(peaks, axis=0)
    masses = tl.sum(tile_masses * tl.exp((tile_peaks - peak) * scale), axis=1)
    log_total = tl.log(tl.sum(masses, axis=0))

    cut = tl.full([], float("-inf"), tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1)):
        cut = _find_cut(logits, top_k, top_p, peak, scale, VOCAB, BITS, SPAN)
        masses = _kept_masses(logits, cut, peak, scale, VOCAB, BLOCKS, SPAN)
    noisy_blocks = tl.log(masses) + _gumbel(key, blocks)
    first = tl.argmax(tl.where(temperature == 0, peaks, noisy_blocks), axis=0) * BLOCK

    columns = first + tl.arange(0, BLOCK)
    values = _load(logits, columns, VOCAB)
    noisy = (values - peak) * scale + _gumbel(key, columns + COUNT)
    noisy = tl.where(values < cut, float("-inf"), noisy)
    offset = tl.argmax(tl.where(temperature == 0, values, noisy), axis=0)
    token = tl.minimum(first + offset, VOCAB - 1)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, (tl.load(logits + token).to(tl.float32) - peak) * scale - log_total)
