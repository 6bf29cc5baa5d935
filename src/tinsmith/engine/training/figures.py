"""The figures that the server works out for each step. `docs/dashboard.md` defines them for users.

Each pass and each sample adds to its step's sums, and the figures are ratios of those. So they do not depend on how a
batch is split into requests.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import xxhash

from tinsmith.engine.outcomes import Failure, Scored
from tinsmith.engine.requests import Forward
from tinsmith.engine.training.scoring import INLINE_SCORES
from tinsmith.protocol.sampling import SampleResult
from tinsmith.protocol.training import Examples

Sums = dict[str, float]
MEANS = {
    "loss": ("loss", "weight"),
    "logprob_gap": ("logprob_gap", "sampled"),
    "kl": ("kl", "sampled"),
    "entropy": ("surprisal", "sampled"),
    "clip_fraction": ("clipped", "clippable"),
    "advantage_mean": ("advantage", "sampled"),
    "reply_tokens": ("reply_tokens", "replies"),
    "cut_off_fraction": ("cut_off", "replies"),
}
"""The figures that are one sum divided by another."""
PHASES = ("time/sampling", "time/passes", "time/optimizer", "time/publishing")


def fingerprint(*arrays: np.ndarray) -> str:
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


async def measure(request: Forward, outcome: Scored | Failure) -> Sums:
    """What a request adds to its step, besides its loss."""
    if not request.backward or isinstance(outcome, Failure):
        return {}
    if request.examples.targets.size <= INLINE_SCORES:
        return _pass_sums(request.examples, outcome.scores)
    return await asyncio.to_thread(_pass_sums, request.examples, outcome.scores)


def _pass_sums(examples: Examples, scores: np.ndarray) -> Sums:
    inputs = examples.inputs
    if "weights" in inputs:
        sums = {"weight": _sum(np.abs(inputs["weights"]))}
    else:
        sums = {"weight": float(np.count_nonzero(inputs["advantages"]))}
    if "advantages" in inputs:
        with np.errstate(all="ignore"):
            sums |= _policy_sums(examples, scores[:, 0])
    return sums


def _policy_sums(examples: Examples, scores: np.ndarray) -> Sums:
    """Over the sampled tokens. Clients give the tokens of a prompt no weight, or else no logprob and no advantage."""
    inputs = {name: values[:, 0] for name, values in examples.inputs.items()}
    if "weights" in inputs:
        sampled = np.flatnonzero(inputs["weights"])
    else:
        sampled = np.flatnonzero((inputs["logprobs"] != 0) | (inputs["advantages"] != 0))
    logprobs = inputs["logprobs"][sampled].astype(np.float64)
    advantages = inputs["advantages"][sampled].astype(np.float64)
    log_ratios = scores[sampled] - logprobs
    ratios = np.exp(log_ratios)
    sums = {
        "sampled": float(len(sampled)),
        "logprob_gap": _sum(np.abs(log_ratios)),
        "kl": _sum(ratios - 1 - log_ratios),
        "surprisal": -_sum(logprobs),
        "advantage": _sum(advantages),
        "advantage_squared": _sum(advantages**2),
    }
    if "clip_low_threshold" in examples.config:
        if "sequence_ratio_mask" in inputs:
            ratios = _datum_ratios(examples, scores - inputs["logprobs"], inputs["sequence_ratio_mask"])[sampled]
        sums["clippable"] = sums["sampled"]
        sums["clipped"] = float(np.count_nonzero(_clipped(examples, ratios, advantages)))
    return sums


def _datum_ratios(examples: Examples, log_ratios: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """For each token, the one ratio that `gspo` gives its datum."""
    starts = examples.offsets[:-1]
    counts = np.add.reduceat(mask, starts, dtype=np.float64)
    totals = np.add.reduceat(log_ratios * mask, starts, dtype=np.float64)
    return np.asarray(np.exp(totals / np.where(counts == 0, 1, counts)).repeat(examples.lengths))


def _clipped(examples: Examples, ratios: np.ndarray, advantages: np.ndarray) -> np.ndarray:
    """Where clipping changed a token's gradient."""
    too_low = ratios < examples.config["clip_low_threshold"]
    too_high = ratios > examples.config["clip_high_threshold"]
    if examples.loss == "cispo":
        return (too_low | too_high) & (advantages != 0)
    capped = ratios > (examples.config.get("dual_clip") or math.inf)
    return (too_high & (advantages > 0)) | ((too_low | capped) & (advantages < 0))


def _sum(values: np.ndarray) -> float:
    return float(values.sum(dtype=np.float64))


def sample_sums(result: SampleResult) -> Sums:
    replies = result.completions
    return {
        "replies": len(replies),
        "reply_tokens": sum(len(reply.tokens) for reply in replies),
        "cut_off": sum(reply.stop_reason == "length" for reply in replies),
    }


def step_figures(step_sums: Mapping[str, float], seconds: float, custom_loss: bool) -> dict[str, float]:
    """The figures of a step that took `seconds` in all. One that has nothing to be worked out from is left out."""
    sums = defaultdict(float, step_sums)
    figures = {name: sums[total] / sums[count] for name, (total, count) in MEANS.items() if sums[count]}
    if sums["tokens"]:
        figures["step_tokens"] = sums["tokens"]
        figures["loss_sum"] = sums["loss"]
    if math.isnan(sums["loss"]):
        figures["loss"] = math.nan
    if custom_loss:
        figures.pop("loss", None)
        figures.pop("loss_sum", None)
    if sums["sampled"]:
        mean = figures.pop("advantage_mean")
        figures["advantage_std"] = math.sqrt(max(0.0, sums["advantage_squared"] / sums["sampled"] - mean * mean))
    phases = {name: sums[name] for name in PHASES if sums[name]}
    return figures | phases | {"time/step": seconds, "time/other": max(0.0, seconds - sum(phases.values()))}
