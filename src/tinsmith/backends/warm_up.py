"""A torch trainer's first passes on a GPU, on a model that nobody owns."""

import numpy as np
import torch

from tinsmith.backends.base import Trainer
from tinsmith.batching.prefixes import SHORTEST_SHARED
from tinsmith.kernels.routing import SMALL_BATCH
from tinsmith.protocol.training import Adam, Examples, Segment
from tinsmith.weights.parameters import ModelSpec

DATUM_TOKENS = 64
GROUP_DATUMS = 65


def warm_up(trainer: Trainer, spec: ModelSpec, tokens: int) -> None:
    """Compile every kernel and claim the activations' memory now, so that no client waits for either."""
    trainer.create("", spec)
    large_batch = max(2 * SMALL_BATCH, tokens)
    for datums in (1, large_batch // DATUM_TOKENS):
        trainer.run([Segment("", _blank_examples(spec, datums))], backward=True)
    # More than a CUDA graph holds, since those compute datums apart.
    trainer.run([Segment("", _blank_examples(spec, GROUP_DATUMS, SHORTEST_SHARED))], backward=True)
    trainer.step("", Adam(grad_clip_norm=1.0), 1)
    trainer.delete("")
    torch.cuda.synchronize()


def _blank_examples(spec: ModelSpec, datums: int, shared: int = 0) -> Examples:
    """Datums of zeros and ones that have their first `shared` tokens in common, and only a few more."""
    tokens = np.zeros((datums, DATUM_TOKENS), np.int32)
    tokens[:, shared : shared + 24] = np.arange(datums)[:, None] >> np.arange(24) & 1
    lengths = np.full(datums, DATUM_TOKENS, np.int32)
    targets = np.zeros((lengths.sum(), 1), np.int32)
    ones = np.ones(targets.shape, np.float32)
    if spec.head == "value":
        inputs = {"weights": ones, "returns": ones, "values": ones}
        return Examples(lengths, tokens.ravel(), targets, "value", {"clip_range": 1.0}, inputs)
    return Examples(lengths, tokens.ravel(), targets, "cross_entropy", {}, {"weights": ones})
