"""From the scores of a request's passes to its outcome."""

import asyncio
import math

import numpy as np

from tinsmith import losses
from tinsmith.engine.outcomes import Failure, Scored
from tinsmith.engine.requests import Forward
from tinsmith.protocol.training import ENTROPY_WEIGHTS, Examples

INLINE_SCORES = 1 << 15
"""More scores than this are evaluated off the event loop."""
SCORES_AT_ONCE = 1 << 20
"""A loss takes several float64 copies of what it is given."""


async def score(request: Forward, pieces: list[np.ndarray]) -> Scored | Failure:
    if request.examples.targets.size <= INLINE_SCORES:
        return _score(request, pieces)
    return await asyncio.to_thread(_score, request, pieces)


def _losses(examples: Examples, scores: np.ndarray) -> tuple[float, np.ndarray]:
    """The summed loss, and its float32 terms."""
    rows = max(1, SCORES_AT_ONCE // scores.shape[1])
    if losses.LOSSES[examples.loss].whole_datums:
        rows = len(scores)
    total = 0.0
    token_losses = np.empty(examples.targets.shape, np.float32)
    with np.errstate(all="ignore"):
        for start in range(0, len(scores), rows):
            terms, _ = losses.loss_terms(examples, scores[start : start + rows], start)
            total += float(terms.sum())
            token_losses[start : start + rows] = terms
    return total, token_losses


def _score(request: Forward, scores_by_pass: list[np.ndarray]) -> Scored | Failure:
    examples = request.examples
    scores = np.concatenate(scores_by_pass)
    loss, token_losses = _losses(examples, scores)
    consequence = " The next optim_step will be skipped if its gradient is not finite." if request.backward else ""
    finite_rows = np.isfinite(scores).all(axis=1)
    if not finite_rows.all():
        datum = examples.offsets.searchsorted(finite_rows.argmin(), "right") - 1
        return Failure(
            f"Datum {datum}: the model's outputs are not finite (NaN or infinite), so its weights have diverged; "
            f"resume from a checkpoint with a lower learning rate.{consequence}",
            by_user=True,
        )
    if not math.isfinite(loss):
        return Failure(f"The {examples.loss} loss is not finite ({loss}); check its inputs.{consequence}", by_user=True)

    metrics = {"loss:sum": loss}
    entropies = None
    if examples.has_entropy:
        entropies = scores[:, -1].copy()
        scores = scores[:, :-1].copy()
        weights = examples.inputs[ENTROPY_WEIGHTS][:, 0].astype(np.float64)
        metrics["entropy:sum"] = float((weights * entropies).sum())
        metrics["entropy_weights:sum"] = float(weights.sum())
    if losses.LOSSES[examples.loss].needs_sampler_top_k:  # The further columns are the engine's own.
        scores = scores[:, :1].copy()
        token_losses = token_losses.sum(axis=1, keepdims=True)
    return Scored(scores, examples.lengths, examples.loss, metrics, request.layout, token_losses, entropies)
