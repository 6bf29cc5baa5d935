"""Reaching the server that a config asks for: a running one, or one started for the run."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import tinker

from tinsmith.errors import UserError
from tinsmith.launch import LOCAL_KEY, LocalServer, connect
from tinsmith.rl.config.shared import Server

HTTP_SECONDS = 10


@dataclass(frozen=True)
class Connection:
    """The SDK's two clients for one server, and a plain one for the routes that the SDK does not know."""

    service: tinker.ServiceClient
    rest: tinker.RestClient
    http: httpx.Client | None = None


@contextmanager
def open_server(
    model: str, server: Server, state_dir: Path | None = None, base_flags: Sequence[str] = ()
) -> Iterator[Connection]:
    """Within the block, whatever the server refuses becomes a `UserError`. `base_flags` are for one that is started."""
    with ExitStack() as stack:
        if server.url:
            url = server.url.rstrip("/")
            key = os.environ.get("TINKER_API_KEY", LOCAL_KEY)
            _check_reachable(url)
        else:
            local_server = stack.enter_context(LocalServer(model, *base_flags, *_flags(server), state_dir=state_dir))
            url = local_server.url
            key = LOCAL_KEY
        http = httpx.Client(base_url=url, headers={"X-API-Key": key}, timeout=HTTP_SECONDS, trust_env=bool(server.url))
        stack.enter_context(http)
        try:
            with connect(url, key) as service:
                try:
                    yield Connection(service, tinker.RestClient(base_url=url, api_key=key), http)
                except Exception as error:  # The SDK would tell the server of the error, but not what it was.
                    service.close("errored", f"{type(error).__name__}: {error}").result()
                    raise
        except tinker.TinkerError as error:
            raise UserError(f"A request to the server for {model} failed: {_reason(error)}") from None


def pin(commit: str | None) -> list[str]:
    """The flags that hold a server to a commit."""
    return ["--revision", commit] if commit else []


def _reason(error: tinker.TinkerError) -> str:
    """The server's own sentence, without the SDK's wrapping."""
    body = getattr(error, "body", None)
    if isinstance(body, dict) and "detail" in body:
        return str(body["detail"])
    return re.sub(r"^Request failed: | for self\.request_id=.*", "", str(error))


def _flags(server: Server) -> list[str]:
    config = server.backend_config.model_dump_json(exclude_unset=True)
    flags = ["--backend", server.backend, "--backend-config", config]
    if server.dtype:
        flags += ["--dtype", server.dtype]
    return [*flags, *server.flags]


def _check_reachable(url: str) -> None:
    """The SDK would retry for a minute before saying so."""
    try:
        status = httpx.get(f"{url}/api/v1/healthz", timeout=30).status_code
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UserError(f"No server answers at {url} ({error}); start one, or leave out url.") from None
    if status == 404:
        raise UserError(f"{url} is not a Tinsmith server; give the URL that `tinsmith serve` prints.")
