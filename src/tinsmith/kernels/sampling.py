"""Drawing tokens from logits, in plain torch. `sampling_triton` draws the same tokens on a GPU.

A draw is Gumbel-max twice: among blocks of the vocabulary by their mass, then among the winner's tokens. That is exact,
needs noise for few tokens, and, unlike an inverse CDF, rarely changes when the logits are rounded differently.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.kernels import uses_triton
from tinsmith.protocol.randomness import mix

BLOCK = 512
"""Changing it changes what every seed draws."""
COLDEST = 1e-30
"""Temperatures are kept between this and its inverse, so that what multiplies the logits is finite and above 0."""
CHUNK_CELLS = 2**20
"""How many logits the reference takes at a time, so that its passes stay in the CPU's cache."""
TOP_BLOCK = 128


class Draws(NamedTuple):
    """How to draw from each row. Top-p applies to what top-k leaves; tokens that tie with the last one kept stay."""

    keys: Tensor
    """int64: all the randomness."""
    temperature: Tensor
    """float32, with 0 for the likeliest token."""
    top_k: Tensor
    """int32, with 0 for all."""
    top_p: Tensor


def inverse_temperature(temperature: Tensor) -> Tensor:
    """What multiplies the logits for reported logprobs, which at temperature 0 are the raw model's."""
    return torch.where(temperature == 0, 1.0, 1 / temperature.clamp(COLDEST, 1 / COLDEST))


def draw(logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    """An int32 token for each row, and its float32 logprob after temperature and before truncation."""
    if uses_triton(logits.device):
        from tinsmith.kernels import sampling_triton

        return sampling_triton.draw(logits, draws)
    return reference_draw(logits, draws)


def reference_draw(logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    size = max(1, CHUNK_CELLS // logits.shape[1])
    chunks = zip(*(tensor.split(size) for tensor in (logits, *draws)), strict=True)
    tokens, logprobs = zip(*(_draw_chunk(chunk.float(), Draws(*rest)) for chunk, *rest in chunks), strict=True)
    return torch.cat(tokens), torch.cat(logprobs)


def top_logits(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The ids (int32) and values of each row's largest logits. Only the blocks with the largest maxima are searched."""
    rows, vocab = logits.shape
    if count * TOP_BLOCK * 2 > vocab:
        values, ids = logits.topk(count)
        return ids.int(), values.float()
    blocks = _in_blocks(logits, TOP_BLOCK, float("-inf"))
    best = blocks.amax(dim=2).topk(count, sorted=False).indices
    values, cells = blocks.gather(1, best[:, :, None].expand(-1, -1, TOP_BLOCK)).view(rows, -1).topk(count)
    return (best.gather(1, cells // TOP_BLOCK) * TOP_BLOCK + cells % TOP_BLOCK).int(), values.float()


def _draw_chunk(logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    greedy, scale, peak = draws.temperature == 0, inverse_temperature(draws.temperature), logits.amax(dim=1)
    mass = (logits - peak[:, None]).mul_(scale[:, None]).exp_()
    log_total = mass.sum(dim=1).log()
    for row in np.flatnonzero(~greedy & ((draws.top_k > 0) | (draws.top_p < 1))):
        cut = _cut(logits[row], scale[row], int(draws.top_k[row]), float(draws.top_p[row]))
        mass[row] *= logits[row] >= cut

    blocks = _in_blocks(mass, BLOCK, 0.0)
    count = blocks.shape[1]
    block = (blocks.sum(dim=2).log() + _gumbel(draws.keys, torch.arange(count))).argmax(dim=1)
    noise = _gumbel(draws.keys, count + block[:, None] * BLOCK + torch.arange(BLOCK))
    tokens = (block * BLOCK + (blocks[torch.arange(rows), block].log() + noise).argmax(dim=1)).clamp(max=vocab - 1)
    tokens[greedy] = logits[greedy].argmax(dim=1)
    return tokens.int(), (logits[torch.arange(rows), tokens] - peak) * scale - log_total


def _cut(logits: Tensor, scale: Tensor, top_k: int, top_p: float) -> float:
    """The smallest logit that a row keeps."""
    ordered = torch.from_numpy(np.sort(logits.numpy())).flip(0)  # NumPy sorts many times faster than torch.
    if 0 < top_k < len(ordered):
        ordered = ordered[: max(1, int((ordered >= ordered[top_k - 1]).sum()))]
    if top_p >= 1:
        return float(ordered[-1])
    mass = ((ordered - ordered[0]) * scale).exp().cumsum(dim=0)
    return float(ordered[(mass < top_p * mass[-1]).sum()])


def _in_blocks(matrix: Tensor, size: int, filler: float) -> Tensor:
    missing = -matrix.shape[1] % size
    return (functional.pad(matrix, (0, missing), value=filler) if missing else matrix).unflatten(1, (-1, size))


def _gumbel(keys: Tensor, counters: Tensor) -> Tensor:
    bits = mix(keys.numpy().view(np.uint64)[:, None], counters.numpy())
    uniform = ((bits >> np.uint64(41)).astype(np.float32) + np.float32(0.5)) * np.float32(2**-23)
    return torch.from_numpy(-np.log(-np.log(uniform)))
