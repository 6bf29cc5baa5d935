"""The megatron-core backend. Nothing of that library is imported until it is needed."""

import importlib.util
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import torch

from tinsmith.backends.base import Backend, Ranks
from tinsmith.backends.distributed import start_process_group
from tinsmith.backends.megatron import cpu
from tinsmith.backends.warm_up import warm_up
from tinsmith.devices.device import describe, open_device
from tinsmith.errors import UserError
from tinsmith.protocol.commands import Capabilities
from tinsmith.protocol.settings import BackendConfig, WorkerSettings
from tinsmith.samplers.base import NoSampler, Sampler
from tinsmith.samplers.builtin.ranks import build_sampler_on_ranks, load_sampling_decoder, require_sampler_layout
from tinsmith.weights.architecture import read_architecture
from tinsmith.weights.base_model import fetch_model
from tinsmith.weights.parameters import ModelSpec, count_weights

NOT_HONOURED = {"fully_sharded_data_parallel_size", "expert_parallel_size"}


def import_megatron() -> None:
    """Quietly: it warns at length of TransformerEngine, Apex and deprecations, none of which concerns a user."""
    if importlib.util.find_spec("megatron") is None:
        raise UserError(
            "This needs megatron-core; on Python 3.12+, run pip install '.[megatron]' in Tinsmith's checkout."
        )
    cpu.stand_in_for_triton()
    logging.getLogger("megatron").setLevel(logging.ERROR)
    # It wraps kernels that are never called here in `torch.compile`, which takes seconds to import.
    with warnings.catch_warnings(action="ignore"), patch("torch.compile", _uncompiled):
        importlib.import_module("megatron.core.models.gpt")


def _uncompiled(function: Callable | None = None, **_: object) -> Callable:
    return function or _uncompiled


def build(settings: WorkerSettings, folder: Path, ranks: Ranks) -> Backend:
    config, arch = settings.config, read_architecture(folder)
    config.refuse_all_but(BackendConfig.model_fields.keys() - NOT_HONOURED, "megatron")
    require_sampler_layout(arch, config, ranks.size)
    device, dtype = open_device(settings, arch, ranks.local_rank)
    import_megatron()
    from tinsmith.backends.megatron import layout, memory, stage, trainer

    transformer_config = layout.transformer_config(arch, config, dtype)
    start_process_group(ranks, device)
    if device.type == "cpu":
        cpu.run_on_cpu()
    layout.start_groups(transformer_config, device)
    own = stage.Stage(arch, transformer_config, device)
    memory.require_room_for_weights(own)
    base = own.load(folder)
    samples_here = not arch.classifier and not settings.vllm
    decoder = load_sampling_decoder(folder, arch, config, device, dtype) if samples_here else None
    budget = memory.plan_budget(own, config.max_tokens_per_micro_batch, count_weights(decoder.arch) if decoder else 0)

    sampler: Sampler = NoSampler()
    max_sample_tokens = arch.context_length
    if decoder:
        sampler, max_sample_tokens = build_sampler_on_ranks(decoder, folder, config, budget.cache_bytes)
    engine = trainer.MegatronTrainer(own, base, folder, config, budget)
    if device.type == "cuda":
        warm_up(engine, ModelSpec(rank=1, head="value" if arch.classifier else "logits"), engine.tokens_per_pass)
        engine.idle()
    capabilities = Capabilities(
        describe(device, dtype, ranks.size),
        engine.tokens_per_pass,
        max_sample_tokens,
        full_fine_tuning=True,
        value_heads=True,
    )
    return Backend(engine, sampler, capabilities)


def convert(model: str, folder: Path) -> None:
    """Write a Hugging Face model as a Megatron checkpoint, on the CPU of this process."""
    import_megatron()
    from tinsmith.backends.megatron.checkpoint import write_converted

    source = fetch_model(model)
    start_process_group(Ranks(), torch.device("cpu"))
    cpu.run_on_cpu()
    try:
        write_converted(source, folder)
    finally:
        torch.distributed.destroy_process_group()
