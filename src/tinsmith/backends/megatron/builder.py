"""Starting a rank: its process groups, its part of the model, its memory plan, and then sampler and trainer."""

from collections.abc import Callable
from pathlib import Path

from tinsmith.backends.assembly import uses_builtin_sampler
from tinsmith.backends.base import Ranks, Trainer
from tinsmith.backends.distributed import start_process_group
from tinsmith.backends.megatron import cpu, layout, memory
from tinsmith.backends.megatron.stage import Stage
from tinsmith.backends.megatron.trainer import MegatronTrainer
from tinsmith.backends.warm_up import warm_up
from tinsmith.devices.device import describe, open_device
from tinsmith.families import read_description
from tinsmith.models.decoder import Decoder
from tinsmith.protocol.settings import WorkerSettings
from tinsmith.samplers.base import Sampler
from tinsmith.samplers.builtin.ranks import build_sampler_on_ranks, load_sampling_decoder, require_sampler_layout
from tinsmith.weights.parameters import ModelSpec, count_weights


class MegatronBuilder:
    """The `Builder` of this backend. The sampler has a layout of its own, and so its own copy of the base model."""

    def __init__(self, settings: WorkerSettings, folder: Path, ranks: Ranks) -> None:
        config = settings.config
        self._config = config
        self._folder = folder
        self.arch = read_description(folder)
        require_sampler_layout(self.arch, config, ranks.size)
        device, dtype = open_device(settings, self.arch, ranks.local_rank)
        transformer_config = layout.transformer_config(self.arch, config, dtype)
        self.device_name = describe(device, dtype, ranks.size)

        start_process_group(ranks, device)
        if device.type == "cpu":
            cpu.run_on_cpu()
        layout.start_groups(transformer_config, device)

        self._stage = Stage(self.arch, transformer_config, device)
        memory.require_room_for_weights(self._stage)
        self._base = self._stage.load(folder)
        self._sampling_decoder: Decoder | None = None
        if uses_builtin_sampler(self.arch, settings):
            self._sampling_decoder = load_sampling_decoder(folder, self.arch, config, device, dtype)
        self._plan = memory.plan_stage_memory(self._stage, kv_cache=self._sampling_decoder is not None)

    def build_sampler(self) -> tuple[Sampler, int]:
        assert self._sampling_decoder is not None
        return build_sampler_on_ranks(self._sampling_decoder, self._folder, self._config, self._plan.cache_bytes)

    def build_trainer(self, release_memory: Callable[[], None]) -> tuple[Trainer, int]:
        sampling = self._sampling_decoder
        snapshot_weights = 0 if sampling is None else count_weights(sampling.arch)
        trainer = MegatronTrainer(
            self._stage, self._base, self._folder, self._config, self._plan, release_memory, snapshot_weights
        )
        del self._base  # Or the trainer could not offload it.
        if self._stage.device.type == "cuda":
            spec = ModelSpec(rank=1, head="value" if self.arch.classifier else "logits")
            warm_up(trainer, spec, trainer.tokens_per_pass)
            trainer.idle()
        return trainer, trainer.tokens_per_pass
