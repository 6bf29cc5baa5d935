"""Drawing tokens from logits, in plain torch. `sampling_triton` draws the same tokens on a GPU.

A draw is Gumbel-max twice: among blocks of the vocabulary by their mass, then among the winner's tokens. That is exact,
needs noise for few tokens, and, unlike an inverse CDF, rarely changes when the logits are rounded differently.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tinsmith.kernels import uses_triton
from tinsmith.kernels.sampling_common import BLOCK, Draws, Masses, inverse_temperature
from tinsmith.kernels.softmax import log_normalizers
from tinsmith.protocol.randomness import mix

CHUNK_CELLS = 2**20
"""How many logits the reference takes at a time, so that its passes stay in the CPU's cache."""
TOP_BLOCK = 128
"""The size of the blocks in which `top_logits` searches."""


def draw(logits: Tensor, draws: Draws, masses: Masses | None = None) -> tuple[Tensor, Tensor]:
    """An int32 token for each row, and its float32 logprob after temperature and before truncation.

    The logits' `masses` save a GPU its pass over them.
    """
    if uses_triton(logits.device):
        from tinsmith.kernels import sampling_triton

        return sampling_triton.draw(logits, draws, masses)
    return reference_draw(logits, draws)


def as_in_training(logits: Tensor, tokens: Tensor, temperature: Tensor, logprobs: Tensor) -> Tensor:
    """The drawn tokens' `logprobs`, by the trainer's own formula in the rows whose logits are not scaled."""
    chosen = logits.gather(1, tokens[:, None].long())[:, 0]
    return torch.where(inverse_temperature(temperature) == 1, chosen - log_normalizers(logits), logprobs)


def reference_draw(logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    chunk_rows = max(1, CHUNK_CELLS // logits.shape[1])
    tokens = []
    logprobs = []
    for start in range(0, len(logits), chunk_rows):
        rows = slice(start, start + chunk_rows)
        chunk_draws = Draws(*(column[rows] for column in draws))
        chunk_tokens, chunk_logprobs = _draw_chunk(logits[rows].float(), chunk_draws)
        tokens.append(chunk_tokens)
        logprobs.append(chunk_logprobs)
    return torch.cat(tokens), torch.cat(logprobs)


def top_logits(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The ids (int32) and values of each row's largest logits. Only the blocks with the largest maxima are searched."""
    rows, vocab = logits.shape
    if count * TOP_BLOCK * 2 > vocab:
        values, ids = logits.topk(count)
        return ids.int(), values.float()
    blocks = _in_blocks(logits, TOP_BLOCK, float("-inf"))
    best_blocks = blocks.amax(dim=2).topk(count, sorted=False).indices
    candidates = blocks.gather(1, best_blocks[:, :, None].expand(-1, -1, TOP_BLOCK)).view(rows, -1)
    values, columns = candidates.topk(count)
    ids = best_blocks.gather(1, columns // TOP_BLOCK) * TOP_BLOCK + columns % TOP_BLOCK
    return ids.int(), values.float()


def _draw_chunk(logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    rows = torch.arange(len(logits))
    vocab = logits.shape[1]
    greedy = draws.temperature == 0
    scale = inverse_temperature(draws.temperature)
    peak = logits.amax(dim=1)
    mass = (logits - peak[:, None]).mul_(scale[:, None]).exp_()
    log_total = mass.sum(dim=1).log()

    truncated = ~greedy & ((draws.top_k > 0) | (draws.top_p < 1))
    for row in np.flatnonzero(truncated):
        cut = _cut(logits[row], scale[row], int(draws.top_k[row]), float(draws.top_p[row]))
        mass[row] *= logits[row] >= cut

    blocks = _in_blocks(mass, BLOCK, 0.0)
    block_count = blocks.shape[1]
    block_noise = _gumbel(draws.keys, torch.arange(block_count))
    block = (blocks.sum(dim=2).log() + block_noise).argmax(dim=1)
    token_noise = _gumbel(draws.keys, block_count + block[:, None] * BLOCK + torch.arange(BLOCK))
    offset = (blocks[rows, block].log() + token_noise).argmax(dim=1)

    tokens = (block * BLOCK + offset).clamp(max=vocab - 1)
    tokens[greedy] = logits[greedy].argmax(dim=1)
    logprobs = (logits[rows, tokens] - peak) * scale - log_total
    return tokens.int(), logprobs


def _cut(logits: Tensor, scale: Tensor, top_k: int, top_p: float) -> float:
    """The smallest logit that a row keeps."""
    ordered = torch.from_numpy(np.sort(logits.numpy())).flip(0)  # NumPy sorts many times faster than torch.
    if 0 < top_k < len(ordered):
        kept_with_ties = int((ordered >= ordered[top_k - 1]).sum())
        ordered = ordered[: max(1, kept_with_ties)]
    if top_p >= 1:
        return float(ordered[-1])
    mass = ((ordered - ordered[0]) * scale).exp().cumsum(dim=0)
    last_kept = (mass < top_p * mass[-1]).sum()
    return float(ordered[last_kept])


def _in_blocks(matrix: Tensor, size: int, filler: float) -> Tensor:
    """From [rows, columns] to [rows, blocks, size], with the last block filled up."""
    missing = -matrix.shape[1] % size
    if missing:
        matrix = functional.pad(matrix, (0, missing), value=filler)
    return matrix.unflatten(1, (-1, size))


def _gumbel(keys: Tensor, counters: Tensor) -> Tensor:
    """Gumbel noise that depends only on each row's key and on the counter."""
    bits = mix(keys.numpy().view(np.uint64)[:, None], counters.numpy())
    uniform = ((bits >> np.uint64(41)).astype(np.float32) + np.float32(0.5)) * np.float32(2**-23)
    return torch.from_numpy(-np.log(-np.log(uniform)))
