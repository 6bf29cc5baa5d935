"""All that it takes to run megatron-core without a GPU."""

import importlib.util
import sys
from types import ModuleType
from typing import Any

import torch


def stand_in_for_triton() -> None:
    """Importing megatron-core imports Triton for a kernel that only mixtures of experts launch."""
    if importlib.util.find_spec("triton") is not None:
        return
    module = ModuleType("megatron.core.transformer.moe.ops.paged_stash")
    vars(module).update(GLOBAL_BLOCK_SIZE=None, paged_stash_copy_kernel=None, paged_stash_pop_kernel=None)
    sys.modules.setdefault(module.__name__, module)


def run_on_cpu() -> None:
    """Point megatron-core's CUDA calls at the CPU, for the rest of this process."""
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.tensor_parallel import random

    for owner, name, replacement in (
        (torch.cuda, "current_device", lambda: torch.device("cpu")),
        (torch.cuda, "synchronize", _nothing),
        (random, "_get_cuda_rng_state", _nothing),
        (random, "_set_cuda_rng_state", _nothing),
        (schedules, "torch", _TorchWithoutCuda()),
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
