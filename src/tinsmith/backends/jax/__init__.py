"""The JAX backend, for TPUs, GPUs and CPUs. It never imports torch. Trainer and sampler share the frozen weights."""

from pathlib import Path

from tinsmith.backends.base import Backend, Ranks
from tinsmith.backends.jax.devices import choose_layout, start_jax
from tinsmith.backends.jax.layout import Layout
from tinsmith.backends.jax.runner import JaxRunner
from tinsmith.backends.jax.tensors import load_arrays
from tinsmith.backends.jax.trainer import JaxTrainer
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.protocol.commands import Capabilities
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.samplers.base import NoSampler, Sampler
from tinsmith.samplers.builtin.scheduler import Scheduler
from tinsmith.weights.base_model import map_weights
from tinsmith.weights.parameters import base_shapes

HONOURED = (
    "tensor_parallel_size",
    "fully_sharded_data_parallel_size",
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


def build(settings: WorkerSettings, folder: Path, ranks: Ranks) -> Backend:
    config = settings.config
    config.refuse_all_but(HONOURED, "jax")
    if config.gradient_checkpointing is False:
        raise UserError("The jax backend always recomputes activations, so gradient_checkpointing cannot be false.")
    start_jax(config, ranks)
    layout, spare = choose_layout(settings, read_description(folder))
    return build_on(layout, spare, settings, folder)


def build_on(layout: Layout, spare: int, settings: WorkerSettings, folder: Path) -> Backend:
    """Of each device's `spare` bytes, a third is the KV cache's and a third is for activations."""
    arch, config = layout.arch, settings.config
    stored = map_weights(folder, base_shapes(arch, "value" if arch.classifier else "logits"))
    base = load_arrays(layout, stored, layout.dtype)
    trainer = JaxTrainer(layout, config, base, stored, spare)
    sampler: Sampler = NoSampler()
    max_sample_tokens = arch.context_length
    if not arch.classifier and not settings.vllm:
        runner = JaxRunner(layout, base, spare // 3, config.max_lora_adapters or layout.sizes.slots)
        sampler, max_sample_tokens = Scheduler(runner, folder), runner.limits.max_tokens
    device = f"{layout.mesh.size} x {layout.mesh.local_devices[0].device_kind}, {layout.dtype}"
    tokens_per_pass = layout.rows * trainer.tokens_per_row
    capabilities = Capabilities(device, tokens_per_pass, max_sample_tokens, full_fine_tuning=True, value_heads=True)
    return Backend(trainer, sampler, capabilities)
