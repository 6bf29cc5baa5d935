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
"""The most logits that exist at once."""


def score_prompt(decoder: Decoder, adapter: LowRank | None, hidden: Tensor, scoring: Scoring) -> PromptScores:
    """`hidden` has a row for each of the scoring's tokens."""
    rows_at_once = max(1, CHUNK_LOGITS // decoder.shard.arch.vocab_size)
    parts = []
    for start in range(0, len(hidden), rows_at_once):
        rows = slice(start, start + rows_at_once)
        states = hidden[rows]
        logits = decoder.logits(states, Routing([(adapter, len(states))], decoder.device))
        parts.append(_score_rows(logits, scoring, rows))
    return join_prompt_scores(parts)


def _score_rows(logits: Tensor, scoring: Scoring, rows: slice) -> PromptScores:
    """`logits` are those of the scoring's `rows`."""
    wanted = scoring.wanted
    normalizers = log_normalizers(logits)[:, None]

    def logprobs_of(tokens: np.ndarray) -> np.ndarray:
        """For [rows, k] tokens. A token of -1 gets 0."""
        chosen = logits.gather(1, upload(tokens.clip(min=0).astype(np.int64), logits.device))
        return np.where(tokens < 0, np.float32(0), (chosen - normalizers).numpy(force=True))

    logprobs = logprobs_of(scoring.next_tokens[rows, None])[:, 0]
    top_k = None
    if wanted.top_k:
        ids, values = top_logits(logits, wanted.top_k)
        top_k = TokenScores(ids.numpy(force=True), (values - normalizers).numpy(force=True))
    targets = None
    if wanted.targets is not None:
        targets = logprobs_of(wanted.targets[rows])
    alternatives = None
    if wanted.alternatives:
        alternatives = _draw_alternatives(logits, scoring.keys[rows], scoring.temperature)
    return PromptScores(logprobs, top_k, targets, alternatives)


def _draw_alternatives(logits: Tensor, keys: np.ndarray, temperature: float) -> TokenScores:
    """A draw from each row for each column of `keys`, without top-k or top-p."""
    top_p = logits.new_ones(len(logits), dtype=torch.float32)
    top_k = torch.zeros_like(top_p, dtype=torch.int32)
    temperatures = torch.ones_like(top_p) * temperature
    ids = []
    logprobs = []
    for column in keys.T:
        column_keys = upload(column.view(np.int64), logits.device)
        column_ids, column_logprobs = draw(logits, Draws(column_keys, temperatures, top_k, top_p))
        ids.append(column_ids)
        logprobs.append(column_logprobs)
    return TokenScores(torch.stack(ids, dim=1).numpy(force=True), torch.stack(logprobs, dim=1).numpy(force=True))
