"""A vLLM server that the worker starts, starts again when it ends, and never leaves behind."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from tinsmith.errors import UserError
from tinsmith.protocol.settings import VllmSettings, WorkerSettings
from tinsmith.weights.megatron import is_converted

EXTENSION = Path(__file__).parent / "extension"
RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""What vLLM takes as its --max-lora-rank. An adapter may have any rank up to that."""
ADAPTERS, SEQUENCES = 4, 512
MEMORY_SHARE = 0.4
"""Of each GPU, which the trainer may share."""
GUARDED = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-'
"""Runs a command beside a guard, which kills the process group when its input closes, as it does with the worker."""
RESTART_SECONDS = 2.0


def server_flags(settings: WorkerSettings, vllm: VllmSettings, folder: Path) -> list[str]:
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
    flags = [str(word) for option in options.items() if option[1] is not None for word in option]
    return [*flags, *["--enforce-eager"] * config.enforce_eager, *vllm.arguments]


class VllmProcess:
    """Returns once the server listens, on a Unix socket that only this user can reach: its routes need no key."""

    def __init__(self, python: str | None, flags: list[str], folder: Path) -> None:
        interpreter = shutil.which(Path(python or sys.executable).expanduser())
        if interpreter is None:
            raise UserError(f"--vllm-python {python} is not a program.")
        folder.mkdir(mode=0o700)
        self._log = folder / "vllm.log"
        self._folder = os.open(folder, os.O_RDONLY)
        self.address = f"/proc/{os.getpid()}/fd/{self._folder}/socket"  # The folder's own path may be too long.
        self._command = ["sh", "-c", GUARDED, "sh", interpreter, "-m", "tinsmith_vllm", *flags, "--uds", self.address]
        inherited = [] if python else os.environ.get("PYTHONPATH", "").split(os.pathsep)
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(EXTENSION), *inherited]))}
        print(f"Starting vLLM. Its log is {self._log}.", file=sys.stderr)
        self._start()
        while not self._listens():
            if self._process.poll() is not None:
                self.kill()
                raise UserError(
                    f"vLLM did not start with {interpreter}; see --vllm-python and --vllm-args. {self.why()}"
                )
            time.sleep(0.1)
        threading.Thread(target=self._supervise, name="vllm-supervisor", daemon=True).start()

    def kill(self) -> None:
        """End all its processes. Others take their place."""
        assert self._process.stdin
        self._process.stdin.close()

    def why(self) -> str:
        """The first error is the cause; the server's own comes after its engine's."""
        lines = self._log.read_text(errors="replace").splitlines()
        errors = [line for line in lines if ("Error: " in line or "error: " in line) and "WARNING" not in line]
        return "Its log says:\n" + "\n".join([*errors[:1], "...", *lines[-10:]] if errors else lines[-10:])

    def _start(self) -> None:
        Path(self.address).unlink(missing_ok=True)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,
            )

    def _listens(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self.address) == 0

    def _supervise(self) -> None:
        while True:
            status = self._process.wait()
            self.kill()
            time.sleep(RESTART_SECONDS)
            with contextlib.suppress(OSError):  # A full disk, say. The next round tries again.
                print(f"vLLM ended with status {status}; starting another. {self.why()}", file=sys.stderr)
                self._start()
