"""An inference server that the worker starts, starts again when it ends, and never leaves behind."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tinsmith.errors import UserError

GUARDED = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-'
"""Runs a command beside a guard, which kills the process group when its input closes, as it does with the worker."""
RESTART_SECONDS = 2.0
POLL_SECONDS = 0.1
ADAPTERS = 4
"""How many adapters a batch may have, without `max_lora_adapters`."""
SEQUENCES = 512
"""How many requests a server runs at once, without `sample_max_num_sequences`."""
MEMORY_SHARE = 0.4
"""Of each GPU, which the trainer may share."""


def find_interpreter(python: str | None, flag: str) -> str:
    """The Python that `flag` named, or else the worker's own."""
    interpreter = shutil.which(Path(python or sys.executable).expanduser())
    if interpreter is None:
        raise UserError(f"{flag} {python} is not a program.")
    return interpreter


def server_environment(extension: Path, own_interpreter: bool) -> dict[str, str]:
    """The worker's, with the extension's folder on the path.

    Another interpreter has packages of its own, and must not see the worker's PYTHONPATH.
    """
    paths = [str(extension)]
    if own_interpreter:
        paths += [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def as_flags(options: Mapping[str, object]) -> list[str]:
    """Each flag followed by its value. Those whose value is `None` are left out."""
    flags = []
    for flag, value in options.items():
        if value is not None:
            flags += [flag, str(value)]
    return flags


class SupervisedProcess(ABC):
    """A server's process group, with its output in a log. A subclass for each kind of server says how it listens."""

    address: str
    """A URL, or the path of a Unix socket."""
    key: str | None = None
    """What its routes ask for, if others could reach them."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        check_restart: Callable[[], None] = lambda: None,
    ) -> None:
        """`check_restart` raises `UserError` while a new process would not serve what the first one did."""
        self._check_restart = check_restart
        self._name = name
        self._command = ["sh", "-c", GUARDED, "sh", *command]
        self._environment = environment
        self._log = log

    @abstractmethod
    def listens(self) -> bool:
        """Whether the server takes connections."""

    @abstractmethod
    def free_address(self) -> None:
        """Remove whatever an earlier process left that would keep a new one from listening."""

    def start(self) -> bool:
        """Wait until the server listens, and supervise it from then on. Returns false if it ends before that."""
        print(f"Starting {self._name}. Its log is {self._log}.", file=sys.stderr)
        self._spawn()
        while not self.listens():
            if self._process.poll() is not None:
                self.kill()
                return False
            time.sleep(POLL_SECONDS)
        threading.Thread(target=self._supervise, name=f"{self._name.lower()}-supervisor", daemon=True).start()
        return True

    def kill(self) -> None:
        """End all its processes, by closing the guard's input. Others take their place."""
        assert self._process.stdin
        self._process.stdin.close()

    def why(self) -> str:
        """The end of the log, after its first error. That is the cause; the server's own comes after its engine's."""
        lines = self._log.read_text(errors="replace").splitlines()
        errors = [line for line in lines if ("Error: " in line or "error: " in line) and "WARNING" not in line]
        shown = lines[-10:]
        if errors:
            shown = [errors[0], "...", *shown]
        return "Its log says:\n" + "\n".join(shown)

    def _spawn(self) -> None:
        self.free_address()
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,
            )

    def _supervise(self) -> None:
        while True:
            status = self._process.wait()
            self.kill()
            time.sleep(RESTART_SECONDS)
            with contextlib.suppress(OSError):  # A full disk, say. The next round tries again.
                self._restart(status)

    def _restart(self, status: int) -> None:
        try:
            self._check_restart()
        except UserError as error:
            print(f"{self._name} has ended, and cannot be started again. {error}", file=sys.stderr)
            return
        print(f"{self._name} ended with status {status}; starting another. {self.why()}", file=sys.stderr)
        self._spawn()
