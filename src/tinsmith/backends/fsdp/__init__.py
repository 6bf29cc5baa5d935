"""The PyTorch backend: one device, or data parallelism, FSDP, tensor and expert parallelism over several."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from tinsmith.backends.assembly import assemble, uses_builtin_sampler
from tinsmith.backends.base import Backend, Ranks, Trainer
from tinsmith.backends.distributed import start_process_group
from tinsmith.backends.fsdp.exactness import enable_exact, require_exact
from tinsmith.backends.fsdp.layout import Layout
from tinsmith.backends.fsdp.memory import passing_bytes
from tinsmith.backends.fsdp.parallel_trainer import ParallelTrainer
from tinsmith.backends.fsdp.trainer import TorchTrainer
from tinsmith.backends.fsdp.trunk import GRAPH_RUNS, GRAPH_SEQUENCES, GraphedTrunk, capture_graphs
from tinsmith.backends.memory import MemoryPlan, plan_memory
from tinsmith.backends.warm_up import warm_up
from tinsmith.devices.device import describe, open_device, require_room
from tinsmith.families.vision import VisionConfig
from tinsmith.kernels import exact
from tinsmith.kernels.experts import can_capture_experts
from tinsmith.kernels.routing import padded_rank
from tinsmith.models.decoder import BLOCKS, Decoder
from tinsmith.models.loading import write_base
from tinsmith.models.sharding import TensorShard, require_divisible
from tinsmith.models.tower import VisionTower
from tinsmith.protocol.commands import GraphLimits
from tinsmith.protocol.settings import WorkerSettings, served_description
from tinsmith.samplers.base import Sampler
from tinsmith.samplers.builtin.ranks import build_sampler_on_ranks, load_sampling_decoder, require_sampler_layout
from tinsmith.weights.parameters import ModelSpec, count_weights
from tinsmith.weights.quantized import frozen_bytes

HONOURED = (
    "tensor_parallel_size",
    "fully_sharded_data_parallel_size",
    "data_parallel_size",
    "expert_parallel_size",
    "sampler_tensor_parallel_size",
    "offload",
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
GRAPH_SHARE = 6
"""Graphs keep their activations for good, so they get at most one part in this many."""


def build(settings: WorkerSettings, folder: Path, ranks: Ranks) -> Backend:
    builder = FsdpBuilder(settings, folder, ranks)
    backend = assemble(builder, settings, shares_prefixes=settings.config.share_prefixes is not False)
    if settings.exact:
        require_exact(backend, builder.arch)
    limits = replace(backend.capabilities, graph_limits=builder.graph_limits(), tokens_per_group=builder.group_tokens)
    return replace(backend, capabilities=limits)


class FsdpBuilder:
    """The `Builder` of this backend. Where their layouts agree, trainer and sampler share the frozen weights."""

    def __init__(self, settings: WorkerSettings, folder: Path, ranks: Ranks) -> None:
        config = settings.config
        self.arch = served_description(folder, settings)
        self.arch.require_blocks(BLOCKS, "fsdp")
        config.refuse_all_but(HONOURED, "fsdp")
        require_divisible(self.arch, config.tensor_parallel_size, "tensor_parallel_size")
        self.arch.require_expert_parallel(config.expert_parallel_size)
        require_sampler_layout(self.arch, config, ranks.size)

        self._config = config
        self._folder = folder
        self._ranks = ranks
        self._device, self._dtype = open_device(settings, self.arch, ranks.local_rank)
        self.device_name = describe(self._device, self._dtype, ranks.size)
        if settings.exact:
            enable_exact(self.arch, self._device, ranks.size)
        if ranks.size > 1:
            start_process_group(ranks, self._device)
        self._layout = Layout(config, self._device, self._dtype)
        data_rank, tensor_rank = divmod(ranks.rank, config.tensor_parallel_size)
        expert_rank = data_rank % config.expert_parallel_size
        self._shard = TensorShard(
            self.arch, tensor_rank, config.tensor_parallel_size, expert_rank, config.expert_parallel_size
        )
        self._decoder = self._load_base_model()
        self._sampling_decoder = self._load_for_sampler() if uses_builtin_sampler(self.arch, settings) else None
        self._tower = None
        if isinstance(self.arch.vision, VisionConfig):
            self._tower = VisionTower(folder, self.arch.vision, self._device, self._dtype)
        self._plan = self._plan_memory()
        self._sampler: Sampler | None = None
        self._graphs: list[GraphedTrunk] = []
        self.group_tokens = 0
        """The `Capabilities.tokens_per_group` of the trainer that was built."""

    def build_sampler(self) -> tuple[Sampler, int]:
        assert self._sampling_decoder is not None
        cache_bytes = self._plan.cache_bytes
        decoder = self._sampling_decoder
        self._sampler, tokens = build_sampler_on_ranks(decoder, self._folder, self._config, cache_bytes, self._tower)
        return self._sampler, tokens

    def build_trainer(self, release_memory: Callable[[], None]) -> tuple[Trainer, int]:
        sampling = self._sampling_decoder
        snapshot_weights = 0 if sampling is None else count_weights(sampling.arch)
        common = self._decoder, self._folder, self._config, self._plan, self._layout
        trainer: TorchTrainer
        if self._ranks.size > 1:
            shares_base = sampling is self._decoder
            trainer = ParallelTrainer(*common, release_memory, shares_base, snapshot_weights, self._tower)
        else:
            self._graphs = self._capture_graphs()
            trainer = TorchTrainer(*common, self._graphs, release_memory, snapshot_weights, self._tower)
            sampler = self._sampler
            if sampler is not None and self._is_launch_bound():
                trainer.borrow_cache_when(lambda: not sampler.busy)
                self.group_tokens = trainer.borrowing_tokens([padded_rank(1, self._device)])
        data_ranks = self._ranks.size // self._shard.size
        tokens_per_pass = trainer.micro_batch_tokens * data_ranks
        if self._device.type == "cuda":
            warm_up(trainer, ModelSpec(rank=1, head="value" if self.arch.classifier else "logits"), tokens_per_pass)
        return trainer, tokens_per_pass

    def graph_limits(self) -> GraphLimits:
        """Those of the trainer that was built. With experts it promises none, as replayed routes take no graph."""
        if not self._graphs or self.arch.mixtures:
            return GraphLimits()
        return GraphLimits(self._graphs[-1].rows, GRAPH_SEQUENCES, GRAPH_RUNS)

    def _is_launch_bound(self) -> bool:
        """Whether larger micro-batches than the plan's would be faster, as on a GPU, and the settings allow them."""
        return self._device.type == "cuda" and not self._config.max_tokens_per_micro_batch

    def _load_base_model(self) -> Decoder:
        local = self._shard.local
        shards = self._layout.shards
        nbytes = frozen_bytes(local, self._dtype.itemsize) // shards + passing_bytes(local, self._dtype, shards)
        remedy = "raise tensor_parallel_size or fully_sharded_data_parallel_size"
        if self.arch.quantization is None:
            remedy += ", or give --quantize"
        require_room(nbytes, self._device, "The base model", remedy)
        decoder = self._layout.new_decoder(self._shard, trained=False)
        return write_base(decoder, self._folder)

    def _load_for_sampler(self) -> Decoder:
        """The trainer's own decoder, where both lay the base model out alike."""
        is_whole = self._layout.shards == 1 and self._shard.expert_size == 1
        if is_whole and self._config.sampler_tensor_parallel_size == self._shard.size:
            return self._decoder
        return load_sampling_decoder(self._folder, self.arch, self._config, self._device, self._dtype)

    def _plan_memory(self) -> MemoryPlan:
        """What a pass will gather or unpack is taken first, so that the plan does not count it as free."""
        local = self._shard.local
        nbytes = passing_bytes(local, self._dtype, self._layout.shards)
        set_aside = torch.empty(nbytes, device=self._device, dtype=torch.uint8)
        plan = plan_memory(local, self._device, self._dtype, kv_cache=self._sampling_decoder is not None)
        del set_aside
        return plan

    def _capture_graphs(self) -> list[GraphedTrunk]:
        config = self._config
        if self._device.type != "cuda" or config.enforce_eager or config.gradient_checkpointing:
            return []
        if self.arch.delta_nets or exact.ENABLED:  # The shapes of their tensors and tables depend on a batch's lengths.
            return []
        if self.arch.mixtures and not can_capture_experts(self._device, self._dtype):
            return []
        return capture_graphs(self._decoder, self._plan.activation_tokens // GRAPH_SHARE, config.max_lora_rank)
