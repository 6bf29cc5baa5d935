"""The built-in sampler on a torch decoder, sized for its device."""

import logging
import math
from functools import partial
from pathlib import Path

from tinsmith.devices.collectives import from_every_rank, neighbours
from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.kernels import uses_triton
from tinsmith.kernels.experts import can_capture_experts
from tinsmith.kernels.key_blocks import count_blocks
from tinsmith.models.decoder import Decoder
from tinsmith.models.tower import VisionTower
from tinsmith.protocol.settings import BackendConfig
from tinsmith.samplers.builtin.graphs import Graphs
from tinsmith.samplers.builtin.runner import Limits, common_window
from tinsmith.samplers.builtin.scheduler import Scheduler
from tinsmith.samplers.builtin.sizing import room_for_adapters, room_for_states
from tinsmith.samplers.builtin.torch_runner import TorchRunner

log = logging.getLogger(__name__)

PAGE_SIZE = 16
SNAPSHOTS = 16
"""The default of `max_lora_adapters`."""
GPU_MAX_SEQUENCES = 512
CPU_MAX_SEQUENCES = 256
GPU_PREFILL_TOKENS = 8192
CPU_PREFILL_TOKENS = 1024


def build_sampler(
    decoder: Decoder, folder: Path, config: BackendConfig, cache_bytes: int, tower: VisionTower | None = None
) -> Scheduler:
    """`folder` holds the tokenizer, and `cache_bytes` is the most that pages and recurrent states may take."""
    arch = decoder.arch
    on_gpu = decoder.device.type == "cuda"
    default_max_sequences = GPU_MAX_SEQUENCES if on_gpu else CPU_MAX_SEQUENCES
    max_sequences = config.sample_max_num_sequences or default_max_sequences
    room = room_for_states(arch, decoder.dtype.itemsize, max_sequences, cache_bytes, uses_triton(decoder.device))
    pages = _count_pages(decoder, room.max_sequences, room.page_bytes)
    if on_gpu:
        partial_results = partial_result_bytes(arch, room.max_sequences, min(arch.context_length, pages * PAGE_SIZE))
        pages = _count_pages(decoder, room.max_sequences, max(room.page_bytes - partial_results, room.page_bytes // 2))
    limits = Limits(
        pages=pages,
        page_size=PAGE_SIZE,
        max_sequences=room.max_sequences,
        snapshots=config.max_lora_adapters or SNAPSHOTS,
        prefill_tokens=GPU_PREFILL_TOKENS if on_gpu else CPU_PREFILL_TOKENS,
        context_length=arch.context_length,
        overlap=on_gpu,
        window=common_window(arch),
        states=room.states,
        routes=bool(arch.mixtures) and common_window(arch) is None,
    )
    graphs = None
    if on_gpu and not config.enforce_eager:
        if arch.mixtures and not can_capture_experts(decoder.device, decoder.dtype):
            log.warning("Sampling runs without CUDA graphs: for experts, they need bfloat16 on an H100 or a B200.")
        else:
            graphs = Graphs(decoder.device)
    adapter_bytes = room_for_adapters(arch, decoder.dtype.itemsize, cache_bytes)
    runner = TorchRunner(decoder, limits, config.max_lora_rank, graphs, adapter_bytes, tower)
    if graphs is not None:
        runner.warm_up()
    return Scheduler(runner, folder, partial(_least_in_replica, decoder.shard.size))


def partial_result_bytes(arch: ModelDescription, max_sequences: int, most_keys: int) -> int:
    """What a decode step on a GPU needs for one layer's attention: a float32 result for each head and block of keys."""
    numbers = max(attention.num_heads * (attention.head_dim + 2) for attention in arch.attentions)
    return 4 * numbers * max_sequences * count_blocks(most_keys)


def _least_in_replica(ranks: int, own: int) -> int:
    if ranks == 1:
        return own
    return min(from_every_rank(own, neighbours(ranks)))


def _count_pages(decoder: Decoder, max_sequences: int, cache_bytes: int) -> int:
    """How many pages the scheduler gets. A page holds all the keys and values of `PAGE_SIZE` tokens."""
    numbers_per_token = sum(attention.state.numbers_per_token for attention in decoder.arch.attentions)
    page_bytes = PAGE_SIZE * numbers_per_token * decoder.dtype.itemsize
    affordable = cache_bytes // page_bytes - 1  # The runner keeps one page for itself.
    if affordable < 2:
        raise UserError(f"The KV cache needs at least {3 * page_bytes} bytes, and only {cache_bytes} are free.")
    # Twice what the running batch can fill leaves ample room for cached prefixes.
    useful = 2 * max_sequences * math.ceil(decoder.arch.context_length / PAGE_SIZE)
    return min(affordable, useful)
