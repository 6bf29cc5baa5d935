"""The JAX backend, for TPUs, GPUs and CPUs. It never imports torch. Trainer and sampler share the frozen weights."""

from collections.abc import Callable
from pathlib import Path

from tinsmith.backends.assembly import assemble
from tinsmith.backends.base import Backend, Ranks, Trainer
from tinsmith.backends.jax.devices import choose_layout, choose_platform, start_jax
from tinsmith.backends.jax.layout import Layout
from tinsmith.backends.jax.runner import JaxRunner, least_of_processes
from tinsmith.backends.jax.tensors import load_arrays
from tinsmith.backends.jax.trainer import JaxTrainer
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.samplers.base import Sampler
from tinsmith.samplers.builtin.scheduler import Scheduler
from tinsmith.weights.base_model import map_weights
from tinsmith.weights.parameters import stored_shapes

HONOURED = (
    "tensor_parallel_size",
    "fully_sharded_data_parallel_size",
    "expert_parallel_size",
    "gradient_checkpointing",
    "max_tokens_per_micro_batch",
    "train_micro_batch_size",
    "share_prefixes",
    "sample_max_num_sequences",
    "max_lora_adapters",
    "max_lora_rank",
    "enforce_eager",
    "num_processes",
    "coordinator_address",
)


class JaxBuilder:
    """Implements `Builder`: loads the base model onto the mesh, and builds a trainer and a sampler on it.

    Of the `spare` bytes that each device has left, a third is the KV cache's and a third is for activations.
    """

    def __init__(self, layout: Layout, spare: int, settings: WorkerSettings, folder: Path) -> None:
        self.arch = layout.arch
        self.device_name = f"{layout.mesh.size} x {layout.mesh.local_devices[0].device_kind}, {layout.dtype}"
        self._layout = layout
        self._spare = spare
        self._config = settings.config
        self._folder = folder
        self._stored = map_weights(folder, stored_shapes(layout.arch))
        self._base = load_arrays(layout, self._stored, layout.dtype)

    def build_sampler(self) -> tuple[Sampler, int]:
        adapter_slots = self._config.max_lora_adapters or self._layout.sizes.slots
        runner = JaxRunner(self._layout, self._base, self._spare // 3, adapter_slots)
        return Scheduler(runner, self._folder, least_of_processes), runner.limits.max_tokens

    def build_trainer(self, release_memory: Callable[[], None]) -> tuple[Trainer, int]:
        """The trainer has its own share of the memory, so it never asks for the sampler's."""
        trainer = JaxTrainer(self._layout, self._config, self._base, self._stored, self._spare)
        return trainer, self._layout.rows * trainer.tokens_per_row


def build(settings: WorkerSettings, folder: Path, ranks: Ranks) -> Backend:
    config = settings.config
    config.refuse_all_but(HONOURED, "jax")
    if config.gradient_checkpointing is False:
        raise UserError("The jax backend always recomputes activations, so gradient_checkpointing cannot be false.")
    if config.share_prefixes:
        raise UserError("The jax backend computes each datum apart, so share_prefixes cannot be true.")
    choose_platform(settings.device)
    start_jax(config, ranks)
    layout, spare = choose_layout(settings, read_description(folder))
    return build_on(layout, spare, settings, folder)


def build_on(layout: Layout, spare: int, settings: WorkerSettings, folder: Path) -> Backend:
    """The backend on a given layout, whose devices each have `spare` bytes beside the base model."""
    return assemble(JaxBuilder(layout, spare, settings, folder), settings)
