"""The built-in sampler on a torch decoder, sized for its device."""

from pathlib import Path

from tinsmith.errors import UserError
from tinsmith.models.decoder import Decoder
from tinsmith.protocol.settings import BackendConfig
from tinsmith.samplers.builtin.graphs import Graphs
from tinsmith.samplers.builtin.runner import Limits, common_window
from tinsmith.samplers.builtin.scheduler import Scheduler
from tinsmith.samplers.builtin.torch_runner import TorchRunner

PAGE_SIZE = 16
SNAPSHOTS = 16
GPU_SEATS, CPU_SEATS = 512, 256
GPU_PREFILL_TOKENS, CPU_PREFILL_TOKENS = 8192, 1024


def build_sampler(decoder: Decoder, folder: Path, config: BackendConfig, cache_bytes: int) -> Scheduler:
    """`folder` holds the tokenizer, and `cache_bytes` is the most that the KV cache may take."""
    arch, on_gpu = decoder.arch, decoder.device.type == "cuda"
    seats = config.sample_max_num_sequences or (GPU_SEATS if on_gpu else CPU_SEATS)
    page_bytes = sum(layer.mixer.state.numbers_per_token for layer in arch.layers) * PAGE_SIZE * decoder.dtype.itemsize
    # The runner takes one page more. Twice what the seats can fill leaves ample room for cached prefixes.
    pages = min(cache_bytes // page_bytes - 1, 2 * seats * -(-arch.context_length // PAGE_SIZE))
    if pages < 2:
        raise UserError(f"The KV cache needs at least {3 * page_bytes} bytes, and only {cache_bytes} are free.")
    limits = Limits(
        pages=pages,
        page_size=PAGE_SIZE,
        max_sequences=seats,
        snapshots=config.max_lora_adapters or SNAPSHOTS,
        prefill_tokens=GPU_PREFILL_TOKENS if on_gpu else CPU_PREFILL_TOKENS,
        context_length=arch.context_length,
        overlap=on_gpu,
        window=common_window(arch),
    )
    graphs = Graphs(decoder.device) if on_gpu and not config.enforce_eager else None
    runner = TorchRunner(decoder, limits, config.max_lora_rank, graphs, adapter_bytes=cache_bytes // 4)
    if graphs:
        runner.warm_up()
    return Scheduler(runner, folder)
