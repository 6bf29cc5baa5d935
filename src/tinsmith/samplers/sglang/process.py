"""The flags, environment and port of an SGLang server that the worker starts."""

import secrets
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
"""The folder that SGLang needs on its PYTHONPATH, to be started as `python -m tinsmith_sglang`."""
HOST = "127.0.0.1"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": HOST}
"""Its ranks are all on this machine."""
DEBUG_DUMPER = "DUMPER_"
"""How the variables begin that switch on SGLang's debug dumper, which listens beyond loopback."""


def server_flags(settings: WorkerSettings, remote: RemoteSamplerSettings, folder: Path) -> list[str]:
    """SGLang's flags for a worker's settings. The user's own come last, and so win."""
    config = settings.config
    if is_converted(folder) and "--model-path" not in remote.arguments:
        raise UserError(
            "SGLang cannot read a converted model; name the original with --sglang-args '--model-path ORIGINAL'."
        )
    options = {
        "--model-path": folder,
        "--dtype": settings.dtype,
        "--tp-size": config.sampler_tensor_parallel_size,
        "--max-lora-rank": config.max_lora_rank,
        "--max-device-loras": (config.max_lora_adapters or ADAPTERS) + 1,  # One is for requests without an adapter.
        "--max-running-requests": config.sample_max_num_sequences or SEQUENCES,
        "--mem-fraction-static": MEMORY_SHARE,
    }
    flags = as_flags(options)
    if config.enforce_eager:
        flags += ["--disable-prefill-cuda-graph", "--disable-decode-cuda-graph"]
    return [*flags, *remote.arguments]


class SglangProcess(SupervisedProcess):
    """A supervised SGLang with Tinsmith's extension. Making one returns once the server listens.

    SGLang cannot listen on a Unix socket. So it has a port on loopback, and a key that only the worker knows.
    """

    def __init__(
        self, python: str | None, flags: list[str], folder: Path, check_restart: Callable[[], None] = lambda: None
    ) -> None:
        interpreter = find_interpreter(python, "--sglang-python")
        folder.mkdir(mode=0o700)
        self._port = _free_port()
        self._rendezvous = folder / "rendezvous"
        self.address = f"http://{HOST}:{self._port}"
        self.key = secrets.token_hex()

        inherited = server_environment(EXTENSION, own_interpreter=not python)
        environment = {name: value for name, value in inherited.items() if not name.startswith(DEBUG_DUMPER)}
        environment |= LOOPBACK
        environment["SGLANG_API_KEY"] = self.key
        environment["SGLANG_ADMIN_API_KEY"] = self.key
        # Its ranks would otherwise meet at a port that is open on every interface.
        environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{self._rendezvous}"

        command = [interpreter, "-m", "tinsmith_sglang", *flags, "--host", HOST, "--port", str(self._port)]
        super().__init__("SGLang", command, environment, folder / "sglang.log", check_restart)
        if not self.start():
            raise UserError(
                f"SGLang did not start with {interpreter}; see --sglang-python and --sglang-args. {self.why()}"
            )

    def listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self._port)) == 0

    def free_address(self) -> None:
        self._rendezvous.unlink(missing_ok=True)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port: int = probe.getsockname()[1]
        return port
