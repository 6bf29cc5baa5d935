"""`tinsmith serve`."""

import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from tinsmith.backends import BackendName
from tinsmith.errors import UserError

if TYPE_CHECKING:
    from tinsmith.engine import Engine

# The panels of `--help`.
SAMPLER = "Sampler"
ACCESS = "Access"
STORAGE = "Storage"
LIMITS = "Limits"


def command(
    base_model: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]SOURCE", help="A Hugging Face name, or a folder. Repeat it for several."),
    ] = None,
    backend: Annotated[BackendName, Option(help="The trainer.")] = "fsdp",
    backend_config: Annotated[str, Option(metavar="JSON", help="Parallel layout and batch sizes.")] = "{}",
    dtype: Annotated[
        Literal["bfloat16", "float32"] | None, Option(show_default="bfloat16 on an accelerator, float32 on a CPU")
    ] = None,
    sampler: Annotated[
        Literal["builtin", "vllm", "sglang"] | None,
        Option(
            help="Without a URL, vllm and sglang start such a server and supervise it.",
            show_default="builtin",
            rich_help_panel=SAMPLER,
        ),
    ] = None,
    external_inference_url: Annotated[
        list[str] | None,
        Option(metavar="URL", help="Sample on a running server. Repeat it for several.", rich_help_panel=SAMPLER),
    ] = None,
    vllm_python: Annotated[
        str | None,
        Option(metavar="PATH", help="The Python that has vLLM.", show_default="this one", rich_help_panel=SAMPLER),
    ] = None,
    vllm_args: Annotated[
        str | None, Option(metavar="FLAGS", help="Further flags for that vLLM.", rich_help_panel=SAMPLER)
    ] = None,
    host: Annotated[str, Option(rich_help_panel=ACCESS)] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.", rich_help_panel=ACCESS)] = 8000,
    api_keys: Annotated[
        Path | None, Option(metavar="FILE", help="Require a key from `tinsmith keys`.", rich_help_panel=ACCESS)
    ] = None,
    allow_no_keys: Annotated[
        bool, Option("--allow-no-keys", help="Serve beyond loopback without keys.", rich_help_panel=ACCESS)
    ] = False,
    client_config: Annotated[
        str, Option(metavar="JSON", help="Change the flags that SDK clients are given.", rich_help_panel=ACCESS)
    ] = "{}",
    state_dir: Annotated[
        Path, Option(help="The journal, and by default all else that lasts.", rich_help_panel=STORAGE)
    ] = Path("tinsmith-state"),
    database_url: Annotated[
        str | None, Option(help="An SQLAlchemy URL, in place of SQLite.", rich_help_panel=STORAGE)
    ] = None,
    checkpoints_base: Annotated[
        str | None, Option(help="A folder or fsspec URL for checkpoints.", rich_help_panel=STORAGE)
    ] = None,
    snapshot_budget_gb: Annotated[
        float, Option(min=0, help="Disk for unnamed sampler weights.", rich_help_panel=LIMITS)
    ] = 20,
    session_timeout: Annotated[
        float, Option(min=0, help="Seconds without a heartbeat that end a session.", rich_help_panel=LIMITS)
    ] = 600,
    worker_timeout: Annotated[
        float, Option(min=0, help="Seconds of silence that restart the worker.", rich_help_panel=LIMITS)
    ] = 600,
    gap_timeout: Annotated[
        float, Option(min=0, help="Seconds to wait for a request that a client skipped.", rich_help_panel=LIMITS)
    ] = 60,
    replay_seconds: Annotated[
        float, Option(min=0, help="Compute that a recovery may have to repeat.", rich_help_panel=LIMITS)
    ] = 60,
    stop_on_eof: Annotated[bool, Option("--stop-on-eof", hidden=True)] = False,
    revision: Annotated[
        str | None, Option(help="The base model's branch, tag or commit on the hub.", show_default="main")
    ] = None,
    allow_other_base: Annotated[
        bool, Option("--allow-other-base", help="Let what was trained on other base weights go on with these.")
    ] = False,
    adapter_memory_gb: Annotated[
        float | None, Option(min=0, help="Host memory for adapters; by default half.", rich_help_panel=LIMITS)
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="A TOML file of base models, each with its own devices and layout.")
    ] = None,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Draw the weights from the config alone, to measure speed and memory.")
    ] = False,
    device: Annotated[
        Literal["auto", "cuda", "cpu"], Option(help="auto takes an accelerator if one can be used.")
    ] = "auto",
    sglang_python: Annotated[
        str | None,
        Option(metavar="PATH", help="The Python that has SGLang.", show_default="this one", rich_help_panel=SAMPLER),
    ] = None,
    sglang_args: Annotated[
        str | None, Option(metavar="FLAGS", help="Further flags for that SGLang.", rich_help_panel=SAMPLER)
    ] = None,
    tiny_layers: Annotated[int | None, Option(min=1, hidden=True)] = None,
    quantize: Annotated[
        Literal["fp8", "nf4"] | None, Option(help="Round the frozen weights to 8 or 4 bits, to save memory.")
    ] = None,
    exact: Annotated[
        bool, Option("--exact", help="Give the trainer's logprobs bit for bit, on one GPU.", rich_help_panel=SAMPLER)
    ] = False,
    devices: Annotated[list[int] | None, Option(hidden=True, help="A table's key, for `tinsmith check`.")] = None,
) -> None:
    """Serve base models to clients of the Tinker SDK."""
    started = time.monotonic()
    _log_to_terminal()
    if stop_on_eof:
        threading.Thread(target=_stop_with_parent, daemon=True).start()
    from tinsmith.api import server
    from tinsmith.api.app import create_app
    from tinsmith.api.call import is_loopback
    from tinsmith.api.keys import KeyFile
    from tinsmith.api.routes.service import parse_client_flags
    from tinsmith.cli.serve.base_models import choose_base_models
    from tinsmith.engine import Engine, EngineSettings
    from tinsmith.protocol.settings import BackendConfig

    if isinstance(base_model, str):  # From a program that calls this function.
        base_model = [base_model]
    flags = {
        "revision": revision or None,
        "backend": backend,
        "backend_config": BackendConfig.parse(backend_config),
        "dtype": dtype,
        "sampler": sampler,
        "external_inference_url": external_inference_url,
        "vllm_python": vllm_python,
        "vllm_args": vllm_args,
        "sglang_python": sglang_python,
        "sglang_args": sglang_args,
        "random_weights": random_weights,
        "device": device,
        "tiny_layers": tiny_layers,
        "quantize": quantize,
        "exact": exact,
        "devices": devices or None,
    }
    bases = choose_base_models(base_model or (), config, flags)
    client_flags = parse_client_flags(client_config)
    keys = None
    if api_keys:
        keys = KeyFile(api_keys)
        keys.read()  # So that a missing or damaged file stops the start.
    elif not is_loopback(host) and not allow_no_keys:
        raise UserError(f"Anyone who reaches {host} could use this server; add --api-keys FILE, or --allow-no-keys.")
    settings = EngineSettings(
        **vars(bases[0]),
        further_bases=tuple(bases[1:]),
        state_dir=state_dir.expanduser().resolve(),
        database_url=database_url,
        checkpoints_base=checkpoints_base,
        session_timeout=session_timeout,
        worker_timeout=worker_timeout,
        gap_timeout=gap_timeout,
        replay_seconds=replay_seconds,
        snapshot_budget_gb=snapshot_budget_gb,
        adapter_memory_gb=adapter_memory_gb,
        allow_other_base=allow_other_base,
    )
    with server.listen(host, port) as listener:
        url = server.url_of(listener)
        log = logging.getLogger("tinsmith")
        sources = ", ".join(base.worker.base_model for base in bases)
        log.info("Opening %s and reading %s", settings.state_dir, sources)
        loopback_only = keys is None and not allow_no_keys
        engine = Engine(settings)
        app = create_app(engine, keys, client_flags, loopback_only)
        for base in bases:
            log.info("Loading %s on the %s backend", base.name or base.worker.base_model, base.worker.backend)
        server.run(app, listener, lambda _: _welcome(engine, url, bool(keys), started))


def _stop_with_parent() -> None:
    """The parent holds the other end of standard input, which closes however the parent ends."""
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _log_to_terminal() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", stream=sys.stderr)
    logging.getLogger("tinsmith").setLevel(logging.INFO)


def _welcome(engine: "Engine", url: str, has_keys: bool, started: float) -> None:
    from tinsmith.weights.random_model import is_random

    key = "<a key from tinsmith keys create>" if has_keys else "tml-local"
    served = []
    for runtime in engine.bases:
        assert runtime.worker.capabilities
        warning = " WITH RANDOM WEIGHTS" if is_random(runtime.folder) else ""
        served.append(f"{runtime.name}{warning} on {runtime.worker.capabilities.device}")
    print(
        f"\nServing {', and '.join(served)}, after {time.monotonic() - started:.0f} s: {url}\n\n"
        f"For a client:\n\n  export TINKER_BASE_URL={url}\n  export TINKER_API_KEY={key}\n",
        flush=True,
    )
