"""Scoring a prompt, a few rows at a time, so that its full logits never exist."""

import numpy as np
import torch
from torch import Tensor

from tinsmith.kernels import upload
from tinsmith.kernels.routing import LowRank, Routing
from tinsmith.kernels.sampling import draw, top_logits
from tinsmith.kernels.sampling_common import Draws
from tinsmith.kernels.softmax import log_normalizers
from tinsmith.models.decoder import Decoder
from tinsmith.protocol.sampling import PromptScores, TokenScores
from tinsmith.samplers.builtin.jobs import join_prompt_scores
from tinsmith.samplers.builtin.runner import Scoring

CHUNK_LOGITS = 2**25


def score_prompt(decoder: Decoder, adapter: LowRank | None, hidden: Tensor, scoring: Scoring) -> PromptScores:
    """`hidden` has a row for each of the scoring's tokens."""
    size = max(1, CHUNK_LOGITS // decoder.shard.arch.vocab_size)
    parts = []
    for start in range(0, len(hidden), size):
        chunk = hidden[start : start + size]
        logits = decoder.logits(chunk, Routing([(adapter, len(chunk))], decoder.device))
        parts.append(_score_chunk(logits, scoring, slice(start, start + size)))
    return join_prompt_scores(parts)


def _score_chunk(logits: Tensor, scoring: Scoring, rows: slice) -> PromptScores:
    wanted, normalizers = scoring.wanted, log_normalizers(logits)[:, None]

    def logprobs_of(tokens: np.ndarray) -> np.ndarray:
        chosen = logits.gather(1, upload(tokens.clip(min=0).astype(np.int64), logits.device))
        return np.where(tokens < 0, np.float32(0), (chosen - normalizers).numpy(force=True))

    top_k = None
    if wanted.top_k:
        ids, values = top_logits(logits, wanted.top_k)
        top_k = TokenScores(ids.numpy(force=True), (values - normalizers).numpy(force=True))
    return PromptScores(
        logprobs_of(scoring.next_tokens[rows, None])[:, 0],
        top_k,
        None if wanted.targets is None else logprobs_of(wanted.targets[rows]),
        _draw_alternatives(logits, scoring.keys[rows], scoring.temperature) if wanted.alternatives else None,
    )


def _draw_alternatives(logits: Tensor, keys: np.ndarray, temperature: float) -> TokenScores:
    ones = logits.new_ones(len(logits), dtype=torch.float32)
    settings = ones * temperature, torch.zeros_like(ones, dtype=torch.int32), ones
    drawn = [draw(logits, Draws(upload(column.view(np.int64), logits.device), *settings)) for column in keys.T]
    return TokenScores(*(torch.stack(columns, dim=1).numpy(force=True) for columns in zip(*drawn, strict=True)))
