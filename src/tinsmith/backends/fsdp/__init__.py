"""The PyTorch backend. Where their layouts agree, its trainer and the built-in sampler share the frozen weights."""

from pathlib import Path

from tinsmith.backends.base import Backend, Ranks
from tinsmith.backends.distributed import start_process_group
from tinsmith.backends.fsdp.budget import Budget, gathered_weights, plan_together
from tinsmith.backends.fsdp.layout import Layout
from tinsmith.backends.fsdp.parallel_trainer import ParallelTrainer
from tinsmith.backends.fsdp.trainer import TorchTrainer
from tinsmith.backends.fsdp.trunk import capture_graphs
from tinsmith.backends.warm_up import warm_up
from tinsmith.devices.device import describe, open_device, require_room
from tinsmith.models.decoder import Decoder
from tinsmith.models.loading import map_base, write_weights
from tinsmith.models.sharding import TensorShard, require_divisible
from tinsmith.protocol.commands import Capabilities
from tinsmith.protocol.settings import BackendConfig, WorkerSettings
from tinsmith.samplers.base import NoSampler, Sampler
from tinsmith.samplers.builtin.ranks import build_sampler_on_ranks, load_sampling_decoder, require_sampler_layout
from tinsmith.weights.architecture import read_architecture
from tinsmith.weights.parameters import ModelSpec, count_weights

HONOURED = (
    "tensor_parallel_size",
    "fully_sharded_data_parallel_size",
    "data_parallel_size",
    "sampler_tensor_parallel_size",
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
GRAPH_SHARE = 6
"""Graphs keep their activations for good, so they get at most one part in this many."""


def build(settings: WorkerSettings, folder: Path, ranks: Ranks) -> Backend:
    config, arch = settings.config, read_architecture(folder)
    config.refuse_all_but(HONOURED, "fsdp")
    require_divisible(arch, config.tensor_parallel_size, "tensor_parallel_size")
    require_sampler_layout(arch, config, ranks.size)
    device, dtype = open_device(settings, arch, ranks.local_rank)
    if ranks.size > 1:
        start_process_group(ranks, device)
    layout = Layout(config, device, dtype)
    shard = TensorShard(arch, ranks.rank % config.tensor_parallel_size, config.tensor_parallel_size)
    weights = count_weights(shard.local) // layout.shards + gathered_weights(shard.local, layout.shards)
    remedy = "raise tensor_parallel_size or fully_sharded_data_parallel_size"
    require_room(weights * dtype.itemsize, device, "The base model", remedy)
    decoder = write_weights(layout.new_decoder(shard, trained=False), map_base(folder, arch).items())
    sampling = None if arch.classifier or settings.vllm else _sampling_decoder(decoder, folder, config)
    plan = plan_together(shard.local, device, dtype, layout.shards)
    budget = Budget(plan, shard.local, dtype, count_weights(sampling.arch) if sampling else 0, layout.shards)

    sampler: Sampler = NoSampler()
    max_sample_tokens = arch.context_length
    if sampling:
        sampler, max_sample_tokens = build_sampler_on_ranks(sampling, folder, config, plan.cache_bytes)
    trainer: TorchTrainer
    if ranks.size > 1:
        trainer = ParallelTrainer(decoder, folder, config, budget, layout, sampler.sleep, sampling is decoder)
    else:
        graphed = device.type == "cuda" and not config.enforce_eager and not config.gradient_checkpointing
        graphs = capture_graphs(decoder, plan.activation_tokens // GRAPH_SHARE, config.max_lora_rank) if graphed else []
        trainer = TorchTrainer(decoder, folder, config, budget, layout, graphs, sampler.sleep)
    tokens_per_pass = trainer.micro_batch_tokens * ranks.size // shard.size
    if device.type == "cuda":
        warm_up(trainer, ModelSpec(rank=1, head="value" if arch.classifier else "logits"), tokens_per_pass)
    capabilities = Capabilities(
        describe(device, dtype, ranks.size),
        tokens_per_pass,
        max_sample_tokens,
        full_fine_tuning=True,
        value_heads=True,
    )
    return Backend(trainer, sampler, capabilities)


def _sampling_decoder(trained_on: Decoder, folder: Path, config: BackendConfig) -> Decoder:
    """The trainer's own, where both lay the base model out alike."""
    if config.fully_sharded_data_parallel_size == 1 and config.sampler_tensor_parallel_size == trained_on.shard.size:
        return trained_on
    return load_sampling_decoder(folder, trained_on.shard.arch, config, trained_on.device, trained_on.dtype)
