"""Finding out by experiment which model a server holds, and what its logprobs mean."""

import contextlib
from dataclasses import dataclass

import numpy as np

from tinsmith.errors import UserError
from tinsmith.protocol.sampling import PromptScoring, SampleJob
from tinsmith.samplers.vllm.dialect import TEMPERATURES, Client, ServerInfo, is_native

MODEL_TOLERANCE = 0.25
"""The mean difference of logprobs. It has to allow for bfloat16 on either side."""
EXTENDED = "start vLLM as python -m tinsmith_vllm, or use --sampler vllm"


@dataclass(frozen=True)
class Probe:
    """A short text, and the trainer's logprobs for all its tokens but the first."""

    tokens: np.ndarray
    logprobs: np.ndarray


@dataclass(frozen=True)
class Abilities:
    models: ServerInfo
    tempered: bool
    """Its logprobs come after temperature."""
    uncut: bool
    """They come before top-k and top-p."""

    def require(self, job: SampleJob, full_weights: bool) -> None:
        if len(job.prompt) + job.max_tokens > self.models.max_tokens:
            raise UserError(
                f"A prompt of {len(job.prompt)} tokens plus max_tokens {job.max_tokens} exceeds the "
                f"{self.models.max_tokens} tokens that vLLM can hold; shorten either."
            )
        stock, cut = not self.models.extended, job.temperature > 0 and not self.uncut
        beyond = {
            "full weights": full_weights and stock,
            "prompt logprobs": job.scoring and stock,
            f"a temperature outside {TEMPERATURES}": not is_native(job.temperature) and stock,
            "a temperature other than 0 or 1": job.temperature not in (0, 1) and not self.tempered,
            "top_k": job.top_k and cut,
            "top_p": job.top_p < 1 and cut,
        }
        for option, is_beyond in beyond.items():
            if is_beyond:
                raise UserError(f"This vLLM cannot honour {option}; {EXTENDED}.")


async def examine(client: Client, base: str, noise: str, probe: Probe, models: ServerInfo) -> Abilities:
    """`base` names an adapter of zeros, and `noise` one that changes only the output layer."""

    async def top_logprobs(model: str, temperature: float, top_k: int = 0) -> np.ndarray:
        job = SampleJob(None, probe.tokens[:4], 1, 0, temperature=temperature, top_k=top_k, top_k_logprobs=5)
        async with contextlib.aclosing(client.generate(model, job, 1)) as pieces:
            (scores,) = [piece.completion.top_k async for piece in pieces if piece.completion]
        assert scores
        return scores.logprobs[0]

    raw = await top_logprobs(base, 0.0)
    scored = (await client.score(base, probe.tokens, PromptScoring())).logprobs
    if raw.max() > 0 or np.exp(raw).sum() > 1.001:
        raise UserError("It reports logits; leave out its --logprobs-mode.")
    if (error := np.abs(scored - probe.logprobs).mean()) > MODEL_TOLERANCE:
        raise UserError(f"It does not hold the base model: its logprobs differ from the trainer's by {error:.2f}.")
    if np.allclose(await top_logprobs(noise, 0.0), raw, rtol=0, atol=1e-3):
        raise UserError("It ignores the output layer's adapter; leave out its --lora-target-modules.")
    spread = np.ptp(await top_logprobs(base, 0.5)) / np.ptp(raw)  # Twice as wide, or the same.
    cut = await top_logprobs(base, 1.0, top_k=1)  # All but the first are impossible, or the same.
    return Abilities(models, tempered=bool(spread > 1.5), uncut=bool(cut[-1] > raw[-1] - 1))
