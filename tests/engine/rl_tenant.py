"""A small seeded RL client of the real SDK, and the processes of the server that it talks to."""

import numpy as np
import psutil
from tinker import types

from tests.api.helpers import datum, text

ADAM = types.AdamParams(learning_rate=0.003, eps=1e-4)
"""Calm enough not to blow up rounding errors, which differ with what shares a pass. Under the default `eps`, a
gradient that is all rounding noise would move its weight by a whole step."""
PROMPT_LENGTH, GROUP = 5, 4


def rl_step(trainer, loss, seed, kind="snapshot", progress=lambda: None):
    """Sample two groups, add up the gradients of both, and step. Returns the sampled tokens."""
    stable = loss == "stable_reinforce"
    sampler = trainer.save_weights_and_get_sampling_client(record_stability_info=stable, kind=kind).result()
    progress()
    prompts = np.random.default_rng(seed).integers(1, 500, (2, PROMPT_LENGTH)).tolist()
    params = types.SamplingParams(max_tokens=6, seed=seed, stop=[])
    groups = [future.result().sequences for future in [sampler.sample(text(one), GROUP, params) for one in prompts]]
    progress()
    for prompt, group in zip(prompts, groups, strict=True):
        rewards = np.array([np.mean(np.array(sequence.tokens) < 250) for sequence in group])
        data = [rl_datum(prompt, *pair) for pair in zip(group, rewards - rewards.mean(), strict=True)]
        trainer.forward_backward(data, loss).result()
        progress()
    trainer.optim_step(ADAM).result()
    progress()
    return [sequence.tokens for group in groups for sequence in group]


def rl_datum(prompt, sequence, advantage):
    before, count, name = [0.0] * (len(prompt) - 1), len(sequence.tokens), sequence.sequence_id
    logprobs, advantages = np.array([before + sequence.logprobs, before + [advantage] * count], np.float32)
    return datum(prompt + sequence.tokens, logprobs=logprobs, advantages=advantages).with_provenance(
        model_input=[
            types.PromptProvenanceSpan(sequence_id=name, length=len(prompt)),
            types.SampledProvenanceSpan(sequence_id=name, length=count - 1),
        ],
        loss_fn_inputs=[
            types.PromptProvenanceSpan(sequence_id=name, offset=1, length=len(prompt) - 1),
            types.SampledProvenanceSpan(sequence_id=name, length=count),
        ],
    )


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def worker_of(server):
    """`None` between two workers."""
    try:
        return next((child for child in descendants(server) if "tinsmith.worker" in child.cmdline()), None)
    except psutil.Error:
        return None
