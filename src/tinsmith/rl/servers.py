"""Reaching the server that a config asks for: a running one, or one started for the run."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import tinker

from tinsmith.errors import UserError
from tinsmith.launch import LOCAL_KEY, LocalServer, connect, reason_of, require_reachable
from tinsmith.rl.config.shared import Server

HTTP_SECONDS = 10


@dataclass(frozen=True)
class Connection:
    """The SDK's two clients for one server, and a plain one for the routes that the SDK does not know."""

    service: tinker.ServiceClient
    rest: tinker.RestClient
    http: httpx.Client | None = None
    device_report: Sequence[str] = ()
    """What a server that was started for the run says of its device."""


@contextmanager
def open_server(
    model: str, server: Server, state_dir: Path | None = None, base_flags: Sequence[str] = ()
) -> Iterator[Connection]:
    """Within the block, whatever the server refuses becomes a `UserError`. `base_flags` are for one that is started."""
    device_report = []
    with ExitStack() as stack:
        if server.url:
            url = server.url.rstrip("/")
            key = os.environ.get("TINKER_API_KEY", LOCAL_KEY)
            require_reachable(url, "start one, or leave out url")
        else:
            local_server = stack.enter_context(LocalServer(model, *base_flags, *_flags(server), state_dir=state_dir))
            url = local_server.url
            key = LOCAL_KEY
            device_report = local_server.device_report()
        http = httpx.Client(base_url=url, headers={"X-API-Key": key}, timeout=HTTP_SECONDS, trust_env=bool(server.url))
        stack.enter_context(http)
        try:
            with connect(url, key) as service:
                try:
                    yield Connection(service, tinker.RestClient(base_url=url, api_key=key), http, device_report)
                except Exception as error:  # The SDK would tell the server of the error, but not what it was.
                    service.close("errored", f"{type(error).__name__}: {error}").result()
                    raise
        except tinker.TinkerError as error:
            raise UserError(f"A request to the server for {model} failed: {reason_of(error)}") from None


def pin(commit: str | None) -> list[str]:
    """The flags that hold a server to a commit."""
    return ["--revision", commit] if commit else []


def _flags(server: Server) -> list[str]:
    config = server.backend_config.model_dump_json(exclude_unset=True)
    flags = ["--backend", server.backend, "--backend-config", config]
    if server.dtype:
        flags += ["--dtype", server.dtype]
    if server.quantize:
        flags += ["--quantize", server.quantize]
    return [*flags, *server.flags]
