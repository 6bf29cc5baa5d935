"""All that it takes to run megatron-core without a GPU."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch


def stand_in_for_triton() -> None:
    """Importing megatron-core imports Triton for a kernel that is never launched here."""
    if importlib.util.find_spec("triton") is not None:
        return
    module = ModuleType("megatron.core.transformer.moe.ops.paged_stash")
    vars(module).update(GLOBAL_BLOCK_SIZE=None, paged_stash_copy_kernel=None, paged_stash_pop_kernel=None)
    sys.modules.setdefault(module.__name__, module)


def run_on_cpu() -> None:
    """Point megatron-core's CUDA calls at the CPU, for the rest of this process."""
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.tensor_parallel import mappings, random
    from megatron.core.transformer.moe import token_dispatcher

    for owner, name, replacement in (
        (torch.cuda, "current_device", lambda: torch.device("cpu")),
        (torch.cuda, "synchronize", _nothing),
        (random, "_get_cuda_rng_state", _nothing),
        (random, "_set_cuda_rng_state", _nothing),
        (schedules, "torch", _TorchWithoutCuda()),
        (token_dispatcher, "torch", _TorchWithoutStreams()),
        (token_dispatcher, "maybe_move_tensor_to_cpu", _already_on_cpu),
        (mappings, "_gather_along_first_dim", partial(_gather_unequal, mappings._gather_along_first_dim)),
    ):
        setattr(owner, name, replacement)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _TorchWithoutCuda:
    """The schedules count tokens in `torch.zeros(..., device="cuda")`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def zeros(self, *args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        return torch.zeros(*args, **kwargs)


class _NoStream:
    """Stands for a CUDA stream, and for an event in it."""

    wait_stream = _nothing
    synchronize = _nothing

    def record_event(self) -> "_NoStream":
        return self


class _TorchWithoutStreams:
    """The all-to-all dispatcher brings its counts of tokens to the host on a stream of its own."""

    cuda = SimpleNamespace(Stream=_NoStream, current_stream=_NoStream, stream=contextlib.nullcontext)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _already_on_cpu(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    """The original makes arrays only of what it has moved."""
    if as_numpy and torch.is_tensor(value):
        return value.numpy()
    return value


def _gather_unequal(
    gather: Callable, rows: torch.Tensor, group: Any, sizes: list[int] | None = None, use_global_buffer: bool = False
) -> torch.Tensor:
    """Unlike NCCL, gloo gathers only equally many rows from each rank."""
    if sizes is None:
        return gather(rows, group, None, use_global_buffer)
    padded = rows.new_zeros(max(*sizes, 1), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = gather(padded, group).chunk(len(sizes))
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
