"""The megatron-core backend. Nothing of that library is imported until it is needed."""

import contextlib
import importlib.util
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from tinsmith.backends.assembly import assemble
from tinsmith.backends.base import Backend, Ranks
from tinsmith.backends.distributed import start_process_group
from tinsmith.backends.megatron import cpu
from tinsmith.errors import UserError
from tinsmith.imports import lasting_imports
from tinsmith.protocol.settings import BackendConfig, WorkerSettings
from tinsmith.weights.base_model import fetch_model

NOT_HONOURED = {"fully_sharded_data_parallel_size"}


def build(settings: WorkerSettings, folder: Path, ranks: Ranks) -> Backend:
    settings.config.refuse_all_but(BackendConfig.model_fields.keys() - NOT_HONOURED, "megatron")
    import_megatron()
    from tinsmith.backends.megatron.builder import MegatronBuilder

    return assemble(
        MegatronBuilder(settings, folder, ranks), settings, shares_prefixes=settings.config.share_prefixes is not False
    )


def convert(model: str, folder: Path, revision: str | None = None) -> None:
    """Write a Hugging Face model as a Megatron checkpoint, on the CPU of this process."""
    import_megatron()
    from tinsmith.backends.megatron.checkpoint import write_converted

    source = fetch_model(model, revision=revision)
    start_process_group(Ranks(), torch.device("cpu"))
    cpu.run_on_cpu()
    try:
        write_converted(source, folder)
    finally:
        torch.distributed.destroy_process_group()


def import_megatron() -> None:
    """Import megatron-core quietly. It warns at length of TransformerEngine and Apex, which do not concern a user."""
    if importlib.util.find_spec("megatron") is None:
        raise UserError(
            "This needs megatron-core; on Python 3.12+, run pip install '.[megatron]' in Tinsmith's checkout."
        )
    cpu.stand_in_for_triton()
    logging.getLogger("megatron").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), _without_torch_compile(), lasting_imports():
        importlib.import_module("megatron.core.models.gpt")


@contextlib.contextmanager
def _without_torch_compile() -> Iterator[None]:
    """On import, megatron-core wraps kernels that are never called here in `torch.compile`, which takes seconds."""
    original = torch.compile
    torch.compile = _uncompiled  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.compile = original


def _uncompiled(function: Callable | None = None, **_: Any) -> Callable:
    """A decorator that does nothing, with or without arguments."""
    return function or _uncompiled
