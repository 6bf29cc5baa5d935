"""From the scores of a request's passes to its outcome."""

import asyncio
import math

import numpy as np

from tinsmith import losses
from tinsmith.engine.outcomes import Failure, Scored
from tinsmith.engine.requests import Forward
from tinsmith.protocol.training import Examples

INLINE_SCORES = 1 << 15
"""More scores than this are evaluated off the event loop."""
SCORES_AT_ONCE = 1 << 20
"""A loss takes several float64 copies of what it is given."""


async def score(request: Forward, pieces: list[np.ndarray]) -> Scored | Failure:
    if request.examples.targets.size <= INLINE_SCORES:
        return _score(request, pieces)
    return await asyncio.to_thread(_score, request, pieces)


def _summed_loss(examples: Examples, scores: np.ndarray) -> float:
    rows = max(1, SCORES_AT_ONCE // scores.shape[1])
    if losses.LOSSES[examples.loss].whole_datums:
        rows = len(scores)
    return sum(
        losses.evaluate(examples, scores[start : start + rows], start)[0] for start in range(0, len(scores), rows)
    )


def _score(request: Forward, scores_by_pass: list[np.ndarray]) -> Scored | Failure:
    examples = request.examples
    scores = np.concatenate(scores_by_pass)
    loss = _summed_loss(examples, scores)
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
    if losses.LOSSES[examples.loss].needs_sampler_top_k:  # The further columns are the engine's own.
        scores = scores[:, :1].copy()
    return Scored(scores, examples.lengths, examples.loss, {"loss:sum": loss}, request.layout)
