"""Finding out by experiment which model a server holds, and what its logprobs mean."""

import contextlib
from dataclasses import dataclass

import numpy as np

from tinsmith.errors import UserError
from tinsmith.protocol.sampling import PromptScoring, SampleJob
from tinsmith.samplers.remote.client import InferenceClient, JobLimits, ServerInfo

MODEL_TOLERANCE = 0.25
"""The mean difference of logprobs. It has to allow for bfloat16 on either side."""


@dataclass(frozen=True)
class Probe:
    """A short text, and the trainer's logprobs for all its tokens but the first."""

    tokens: np.ndarray
    logprobs: np.ndarray


async def examine(client: InferenceClient, base: str, noise: str, probe: Probe, models: ServerInfo) -> JobLimits:
    """Refuse a server that would give wrong numbers, and find out which options the others honour.

    `base` names an adapter of zeros, and `noise` one that changes only the output layer.
    """

    async def top_logprobs(model: str, temperature: float, top_k: int = 0) -> np.ndarray:
        """The five highest logprobs after the start of the probe's text."""
        prompt = probe.tokens[:4]
        job = SampleJob(None, prompt, max_tokens=1, seed=0, temperature=temperature, top_k=top_k, top_k_logprobs=5)
        async with contextlib.aclosing(client.generate(model, job, 1)) as chunks:
            (scores,) = [chunk.completion.top_k async for chunk in chunks if chunk.completion]
        assert scores
        return scores.logprobs[0]

    raw = await top_logprobs(base, temperature=0.0)
    scores = await client.score(base, probe.tokens, PromptScoring())
    if raw.max() > 0 or np.exp(raw).sum() > 1.001:
        raise UserError(f"It reports logits; {client.advice.reports_logits}.")

    error = np.abs(scores.logprobs - probe.logprobs).mean()
    if error > MODEL_TOLERANCE:
        raise UserError(f"It does not hold the base model: its logprobs differ from the trainer's by {error:.2f}.")

    with_noise = await top_logprobs(noise, temperature=0.0)
    if np.allclose(with_noise, raw, rtol=0, atol=1e-3):
        raise UserError(f"It ignores the output layer's adapter; {client.advice.ignores_output_adapter}.")

    # At half the temperature, logprobs that come after it lie twice as far apart.
    at_half = await top_logprobs(base, temperature=0.5)
    tempered = bool(np.ptp(at_half) / np.ptp(raw) > 1.5)
    # With a top-k of 1, logprobs that come after the cut make all tokens but the first impossible.
    with_cut = await top_logprobs(base, temperature=1.0, top_k=1)
    uncut = bool(with_cut[-1] > raw[-1] - 1)
    return client.limits(models, tempered, uncut)
