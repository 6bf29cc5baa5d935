"""The PyTorch backend. On one device, its trainer and the built-in sampler share one copy of the frozen weights."""

from pathlib import Path

import numpy as np
import torch

from tinsmith.backends.base import Backend, Ranks
from tinsmith.backends.fsdp.memory import plan_memory
from tinsmith.backends.fsdp.trainer import TorchTrainer
from tinsmith.backends.fsdp.trunk import capture_graphs
from tinsmith.kernels.routing import SMALL_BATCH
from tinsmith.models.device import describe, open_device
from tinsmith.models.loading import load_decoder
from tinsmith.protocol.commands import Capabilities
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.protocol.training import Adam, Examples, Segment
from tinsmith.samplers.base import NoSampler, Sampler
from tinsmith.samplers.builtin.build import build_sampler
from tinsmith.weights.architecture import read_architecture
from tinsmith.weights.parameters import ModelSpec

HONOURED = (
    "offload",
    "gradient_checkpointing",
    "max_tokens_per_micro_batch",
    "train_micro_batch_size",
    "sample_max_num_sequences",
    "max_lora_adapters",
    "max_lora_rank",
    "enforce_eager",
    "num_processes",
    "coordinator_address",
)
GRAPH_SHARE = 8
"""Graphs keep their activations for good, so they get at most one part in this many."""


def build(settings: WorkerSettings, folder: Path, ranks: Ranks) -> Backend:
    config, arch = settings.config, read_architecture(folder)
    config.refuse_all_but(HONOURED, "fsdp")
    device, dtype = open_device(settings, arch, ranks.local_rank)
    decoder = load_decoder(folder, arch, device, dtype)
    plan = plan_memory(arch, device, dtype)

    sampler: Sampler = NoSampler("The base model is a classifier, which cannot be sampled from.")
    max_sample_tokens = arch.context_length
    if not arch.classifier:
        sampler = builtin = build_sampler(decoder, folder, config, plan.cache_bytes)
        max_sample_tokens = builtin.limits.max_tokens
    graphed = device.type == "cuda" and not config.enforce_eager and not config.gradient_checkpointing
    graphs = capture_graphs(decoder, plan.activation_tokens // GRAPH_SHARE, config.max_lora_rank) if graphed else []
    trainer = TorchTrainer(decoder, config, plan, graphs, sampler.sleep)
    if device.type == "cuda":
        _warm_up(trainer, ModelSpec(rank=1, head="value" if arch.classifier else "logits"))
    capabilities = Capabilities(
        describe(device, dtype, ranks.size),
        trainer.micro_batch_tokens,
        max_sample_tokens,
        full_fine_tuning=False,
        value_heads=True,
    )
    return Backend(trainer, sampler, capabilities)


def _warm_up(trainer: TorchTrainer, spec: ModelSpec) -> None:
    """Compile every kernel and claim the activations' memory now, so that no client waits for either."""
    trainer.create("", spec)
    for count in (1, max(2 * SMALL_BATCH, trainer.micro_batch_tokens) // 64):
        zeros, ones = np.zeros((64 * count, 1), np.int32), np.ones((64 * count, 1), np.float32)
        loss, config, inputs = "cross_entropy", {}, {"weights": ones}
        if spec.head == "value":
            loss, config, inputs = "value", {"clip_range": 1.0}, {"weights": ones, "returns": ones, "values": ones}
        examples = Examples(np.full(count, 64, np.int32), zeros[:, 0], zeros, loss, config, inputs)
        trainer.run([Segment("", examples)], backward=True)
    trainer.step("", Adam(grad_clip_norm=1.0), 1)
    trainer.delete("")
    torch.cuda.synchronize()
