"""Adapters with both matrices non-zero, and batches for them, for tests that call a trainer in their own process."""

import numpy as np

from tinsmith.backends.base import Ranks
from tinsmith.backends.fsdp import build
from tinsmith.families import read_description
from tinsmith.protocol.settings import BackendConfig, WorkerSettings
from tinsmith.protocol.training import Examples, Segment
from tinsmith.weights.parameters import ModelSpec, trainable_shapes


def backend_for(folder, dtype=None, **config):
    return build(WorkerSettings(str(folder), config=BackendConfig(**config), dtype=dtype), folder, Ranks())


def add_tenant(trainer, folder, rank, lengths, name=None):
    """Returns its spec, its weights and a cross-entropy batch, a third of whose weights are zero."""
    rng, spec, arch = np.random.default_rng(rank), ModelSpec(rank), read_description(folder)
    weights = {
        key: rng.standard_normal(shape, np.float32) * np.float32(0.01 if "lora_B" in key else shape[1] ** -0.5)
        for key, shape in trainable_shapes(arch, spec).items()
    }
    trainer.create(name or str(rank), spec)
    trainer.write(name or str(rank), "weights", weights.items())
    tokens, targets = rng.integers(arch.vocab_size, size=(2, sum(lengths), 1), dtype=np.int32)
    inputs = {"weights": rng.integers(3, size=targets.shape).astype(np.float32)}
    examples = Examples(np.array(lengths, np.int32), tokens[:, 0], targets, "cross_entropy", {}, inputs)
    return spec, weights, Segment(name or str(rank), examples)


def flat(tensors):
    return np.concatenate([tensor.ravel() for _, tensor in sorted(dict(tensors).items())])


def distance(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
