"""Running a server as a child process, for the commands that bring their own."""

import math
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self

import httpx

from tinsmith.errors import UserError
from tinsmith.protocol.settings import UNUSED_GPU

if TYPE_CHECKING:
    import tinker

LOCAL_KEY = "tml-local"
"""The SDK insists on a key of this form, even for a server that has none."""
STOP_SECONDS = 60
OWN_FLAGS = ("--port", "--state-dir")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def split_base_model(argument: str) -> tuple[str | None, str]:
    """The name, if it has one, and the source in a `--base-model`. A folder's own path may hold an equals sign."""
    name, equals, source = argument.partition("=")
    if not equals or Path(argument).expanduser().is_dir():
        return None, argument
    if not name or not source:
        raise UserError(f"--base-model {argument} is neither a folder nor of the form NAME=SOURCE.")
    return name, source


def connect(url: str, api_key: str = LOCAL_KEY) -> "tinker.ServiceClient":
    """A client of the official SDK, with its telemetry off."""
    os.environ["TINKER_TELEMETRY"] = "0"
    import tinker

    return tinker.ServiceClient(base_url=url, api_key=api_key)


def require_reachable(url: str, remedy: str) -> None:
    """The SDK would retry for a minute before saying so."""
    try:
        status = httpx.get(f"{url}/api/v1/healthz", timeout=30).status_code
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UserError(f"No server answers at {url} ({error}); {remedy}.") from None
    if status == 404:
        raise UserError(f"{url} is not a Tinsmith server; give the URL that `tinsmith serve` prints.")


def reason_of(error: "tinker.TinkerError") -> str:
    """The server's own sentence, without the SDK's wrapping."""
    body = getattr(error, "body", None)
    if isinstance(body, dict) and "detail" in body:
        return str(body["detail"])
    return re.sub(r"^Request failed: | for self\.request_id=.*", "", str(error))


class LocalServer:
    """`tinsmith serve` as a child process on a free loopback port, for the length of a `with` block.

    Without a `state_dir`, its state is deleted when the block ends. Further base models go among the `flags`.
    """

    def __init__(
        self, base_model: str, *flags: str, state_dir: Path | None = None, env: Mapping[str, str] | None = None
    ) -> None:
        for flag in flags:
            option, _, _ = flag.partition("=")
            if option in OWN_FLAGS:
                raise UserError(f"A server that is started for you chooses its own {option}; leave that flag out.")
        self._scratch = tempfile.TemporaryDirectory(prefix="tinsmith-")
        self._env = {**os.environ, **(env or {})}
        port = free_port()
        name, source = split_base_model(base_model)
        self.base_model = name or source
        self.state_dir = state_dir or Path(self._scratch.name, "state")
        self.log = Path(self._scratch.name, "server.log")
        self.url = f"http://127.0.0.1:{port}"
        self._command = [sys.executable, "-m", "tinsmith", "serve", "--base-model", base_model, "--port", str(port)]
        self._command += ["--state-dir", str(self.state_dir), "--stop-on-eof", *flags]

    def start(self) -> None:
        """Start, or start again on the same port and state, without waiting.

        It runs in a process session of its own, so Ctrl-C reaches only the caller, which can finish first. It stops
        when its standard input closes.
        """
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=self._env, start_new_session=True
            )

    def wait_until_ready(self, timeout: float = math.inf) -> None:
        deadline = time.monotonic() + timeout
        with httpx.Client(trust_env=False) as http:
            while self.process.poll() is None:
                if time.monotonic() > deadline:
                    raise TimeoutError
                try:
                    if http.get(f"{self.url}/api/v1/healthz").json()["status"] != "starting":
                        return
                except httpx.TransportError:
                    pass
                time.sleep(0.05)
        ending = "\n".join(self.log.read_text(errors="replace").splitlines()[-40:])
        refusal = re.search(r"^tinsmith: (.*)", ending, re.MULTILINE | re.DOTALL)
        if refusal and "Traceback" not in ending:
            raise UserError(f"The server did not start: {refusal[1]}")
        raise UserError(f"The server did not start. Its log ends:\n{ending}")

    def device_report(self) -> list[str]:
        """Of a server that is ready: any warning of a GPU that it cannot use, and then what it computes on."""
        while True:  # The line comes a moment after the server is ready.
            log = self.log.read_text(errors="replace")
            serving = re.search(r"^(Serving .*), after \d+ s", log, re.MULTILINE)
            if serving:
                warnings = dict.fromkeys(line for line in log.splitlines() if line.startswith(UNUSED_GPU))
                return [*warnings, serving[1]]
            if self.process.poll() is not None:
                raise UserError("The server ended as soon as it had started.")
            time.sleep(0.05)

    def stop(self) -> None:
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if self.process.stdin:
            self.process.stdin.close()

    def __enter__(self) -> Self:
        self.start()
        try:
            self.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._scratch.cleanup()
