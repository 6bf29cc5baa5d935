"""`tight_memory.py MODEL LENGTH...`: train on a datum of each length, with room for the activations of 20 tokens.

For each it prints how often the trainer asked for the KV cache, and what it recomputed.
"""

import dataclasses
import json
import sys
from pathlib import Path

import numpy as np

from tinsmith.backends.base import Ranks
from tinsmith.backends.megatron import import_megatron
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.protocol.training import Examples, Segment
from tinsmith.weights.parameters import ModelSpec

import_megatron()

from tinsmith.backends.megatron.builder import MegatronBuilder  # noqa: E402

model, *lengths = sys.argv[1:]
builder = MegatronBuilder(WorkerSettings(base_model=model, backend="megatron"), Path(model), Ranks())
builder._plan = dataclasses.replace(builder._plan, activation_tokens=20, micro_batch_tokens=20)
releases = []
trainer, _ = builder.build_trainer(lambda: releases.append(True))
trainer.create("model", ModelSpec(rank=2))
for length in map(int, lengths):
    releases.clear()
    tokens = np.zeros(length, np.int32)
    weights = {"weights": np.ones((length, 1), np.float32)}
    examples = Examples(np.int32([length]), tokens, tokens[:, None], "cross_entropy", {}, weights)
    trainer.run([Segment("model", examples)], backward=True)
    print(json.dumps([len(releases), builder._stage.config.recompute_granularity]))
