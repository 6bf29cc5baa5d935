"""The flags, environment and socket of a vLLM server that the worker starts."""

import os
import socket
from collections.abc import Callable
from pathlib import Path

from tinsmith.errors import UserError
from tinsmith.protocol.settings import RemoteSamplerSettings, WorkerSettings
from tinsmith.samplers.remote.process import (
    ADAPTERS,
    MEMORY_SHARE,
    SEQUENCES,
    SupervisedProcess,
    as_flags,
    find_interpreter,
    server_environment,
)
from tinsmith.weights.megatron import is_converted

EXTENSION = Path(__file__).parent / "extension"
"""The folder that vLLM needs on its PYTHONPATH, to be started as `python -m tinsmith_vllm`."""
RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""What vLLM takes as its --max-lora-rank. An adapter may have any rank up to that."""


def server_flags(settings: WorkerSettings, vllm: RemoteSamplerSettings, folder: Path) -> list[str]:
    """vLLM's flags for a worker's settings. The user's own come last, and so win."""
    config = settings.config
    if config.max_lora_rank > RANKS[-1]:
        raise UserError(f"vLLM cannot honour a max_lora_rank above {RANKS[-1]}.")
    if is_converted(folder) and "--model" not in vllm.arguments:
        raise UserError("vLLM cannot read a converted model; name the original with --vllm-args '--model ORIGINAL'.")
    options = {
        "--model": folder,
        "--dtype": settings.dtype,
        "--max-model-len": -1,  # The model's context, or as much of it as memory holds.
        "--tensor-parallel-size": config.sampler_tensor_parallel_size,
        "--max-lora-rank": next(rank for rank in RANKS if rank >= config.max_lora_rank),
        "--max-loras": config.max_lora_adapters or ADAPTERS,
        "--max-num-seqs": config.sample_max_num_sequences or SEQUENCES,
        "--gpu-memory-utilization": MEMORY_SHARE,
    }
    flags = as_flags(options)
    if config.enforce_eager:
        flags.append("--enforce-eager")
    return [*flags, *vllm.arguments]


class VllmProcess(SupervisedProcess):
    """A supervised vLLM with Tinsmith's extension. Making one returns once the server listens.

    It listens on a Unix socket that only this user can reach, so its routes need no key.
    """

    def __init__(
        self, python: str | None, flags: list[str], folder: Path, check_restart: Callable[[], None] = lambda: None
    ) -> None:
        interpreter = find_interpreter(python, "--vllm-python")
        folder.mkdir(mode=0o700)
        # The folder's own path may be too long for a socket, so it is reached through a descriptor that stays open.
        descriptor = os.open(folder, os.O_RDONLY)
        self.address = f"/proc/{os.getpid()}/fd/{descriptor}/socket"
        command = [interpreter, "-m", "tinsmith_vllm", *flags, "--uds", self.address]
        environment = server_environment(EXTENSION, own_interpreter=not python)
        super().__init__("vLLM", command, environment, folder / "vllm.log", check_restart)
        if not self.start():
            raise UserError(f"vLLM did not start with {interpreter}; see --vllm-python and --vllm-args. {self.why()}")

    def listens(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self.address) == 0

    def free_address(self) -> None:
        Path(self.address).unlink(missing_ok=True)
