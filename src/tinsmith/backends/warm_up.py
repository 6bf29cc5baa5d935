"""A torch trainer's first passes on a GPU, on a model that nobody owns."""

import numpy as np
import torch

from tinsmith.backends.base import Trainer
from tinsmith.kernels.routing import SMALL_BATCH
from tinsmith.protocol.training import Adam, Examples, Segment
from tinsmith.weights.parameters import ModelSpec


def warm_up(trainer: Trainer, spec: ModelSpec, tokens: int) -> None:
    """Compile every kernel and claim the activations' memory now, so that no client waits for either."""
    trainer.create("", spec)
    for count in (1, max(2 * SMALL_BATCH, tokens) // 64):
        zeros, ones = np.zeros((64 * count, 1), np.int32), np.ones((64 * count, 1), np.float32)
        loss, config, inputs = "cross_entropy", {}, {"weights": ones}
        if spec.head == "value":
            loss, config, inputs = "value", {"clip_range": 1.0}, {"weights": ones, "returns": ones, "values": ones}
        examples = Examples(np.full(count, 64, np.int32), zeros[:, 0], zeros, loss, config, inputs)
        trainer.run([Segment("", examples)], backward=True)
    trainer.step("", Adam(grad_clip_norm=1.0), 1)
    trainer.delete("")
    torch.cuda.synchronize()
