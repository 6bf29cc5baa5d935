"""Turning `--exact` on, and trying it at start. Its promise rests on how this GPU and this Triton order their sums."""

import logging

import numpy as np
import torch

from tinsmith.backends.base import Backend
from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.kernels import exact, uses_triton
from tinsmith.protocol.sampling import PromptScoring, SampleJob, SampleResult
from tinsmith.protocol.training import Examples, Segment
from tinsmith.samplers.base import Sampler
from tinsmith.weights.parameters import ModelSpec, trainable_shapes

log = logging.getLogger(__name__)

PROBE = ""
"""The name of the model and of the snapshot that are tried. No client can have it."""
PROMPT_TOKENS = 1100
"""More than a small batch, and than two of attention's blocks."""
REPLY_TOKENS = 4
SAMPLES = (1, 200)
"""Decode steps of both sizes, as a small one takes other tiles than a large one."""


def enable_exact(arch: ModelDescription, device: torch.device, ranks: int) -> None:
    """Or refuse what cannot keep the promise."""
    if not uses_triton(device):
        raise UserError("--exact needs a GPU: on a CPU, torch's products round differently in batches of other sizes.")
    if ranks > 1:
        raise UserError(f"--exact needs one GPU, but this layout has {ranks} ranks; leave out one of the two.")
    if arch.classifier:
        raise UserError("--exact is about sampling, but the base model is a classifier; leave it out.")
    exact.ENABLED = True


def require_exact(backend: Backend, arch: ModelDescription) -> None:
    """Sample with a random adapter, and refuse to start unless the trainer gives the same logprobs."""
    generator = np.random.default_rng(0)
    spec = ModelSpec(rank=1, alpha=1.0)
    shapes = trainable_shapes(arch, spec)
    weights = ((name, 0.02 * generator.standard_normal(shape, np.float32)) for name, shape in shapes.items())
    backend.trainer.create(PROBE, spec)
    backend.trainer.write(PROBE, "weights", weights)
    backend.sampler.publish(PROBE, spec, backend.trainer.weights(PROBE))

    length = min(PROMPT_TOKENS, backend.capabilities.max_sample_tokens - REPLY_TOKENS)
    prompt = generator.integers(arch.vocab_size, size=length, dtype=np.int32)
    for samples in SAMPLES:
        result = _sample(backend.sampler, SampleJob(PROBE, prompt, REPLY_TOKENS, 0, samples, scoring=PromptScoring()))
        assert result.prompt is not None
        reply = result.completions[-1]
        sampled = np.concatenate([result.prompt.logprobs, reply.logprobs])
        (trained,) = backend.trainer.run([Segment(PROBE, _as_datum(np.append(prompt, reply.tokens)))], backward=False)
        if not np.array_equal(sampled, trained[:, 0]):
            raise UserError(
                f"--exact cannot keep its promise on {backend.capabilities.device}: in a trial, the sampler's logprobs "
                f"differed from the trainer's by up to {np.abs(sampled - trained[:, 0]).max():.1e}. Leave it out."
            )
    backend.sampler.drop(PROBE)
    backend.trainer.delete(PROBE)
    log.info("Exact: at temperature 1, the base model's and adapters' logprobs. Not exact: gradients and values.")


def _sample(sampler: Sampler, job: SampleJob) -> SampleResult:
    sampler.submit(0, job)
    while True:
        for _, event in sampler.step():
            if isinstance(event, UserError):
                raise event
            if isinstance(event, SampleResult):
                return event


def _as_datum(text: np.ndarray) -> Examples:
    weights = np.ones((len(text) - 1, 1), np.float32)
    lengths = np.array([len(text) - 1], np.int32)
    return Examples(lengths, text[:-1], text[1:, None], "cross_entropy", {}, {"weights": weights})
