"""`tinsmith check`."""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from tinsmith.backends import BackendName

CONTEXT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
"""So that a whole `tinsmith serve` command can be pasted."""
SAMPLER_FLAGS = ("sampler", "external_inference_url", "vllm_python", "vllm_args", "sglang_python", "sglang_args")


def command(
    context: typer.Context,
    base_model: Annotated[list[str] | None, Option(metavar="[NAME=]SOURCE", help="Only its config is read.")] = None,
    backend: Annotated[BackendName, Option(help="The trainer.")] = "fsdp",
    backend_config: Annotated[str, Option(metavar="JSON", help="Parallel layout and batch sizes.")] = "{}",
    dtype: Literal["bfloat16", "float32"] | None = None,
    device: Literal["auto", "cuda", "cpu"] = "auto",
    revision: str | None = None,
    timeout: Annotated[float, Option(min=1, help="Seconds without an answer that count as a hang.")] = 300,
    quantize: Literal["fp8", "nf4"] | None = None,
    exact: Annotated[bool, Option("--exact")] = False,
    config: Annotated[Path | None, Option(metavar="FILE", help="Each of its base models is checked in turn.")] = None,
) -> None:
    """Train, sample and recover a tiny model in your layout, and compare it with a float32 run on the CPU."""
    others = _read_as_serve(context)
    from tinsmith.check.run import check_model, describe_software
    from tinsmith.cli.serve.base_models import choose_base_models
    from tinsmith.protocol.settings import BackendConfig

    flags = {
        "revision": revision or None,
        "backend": backend,
        "backend_config": BackendConfig.parse(backend_config),
        "dtype": dtype,
        "device": device,
        "quantize": quantize,
        "exact": exact,
        **{name: others[name] for name in SAMPLER_FLAGS},
    }
    bases = choose_base_models(base_model or (), config, flags)
    for line in describe_software():
        typer.echo(line)
    if context.args:
        typer.echo(f"NOT CHECKED: {shlex.join(context.args)}")

    all_agree = True
    for base in bases:
        all_agree &= check_model(base.worker, base.revision, timeout, typer.echo)
    if not all_agree:
        typer.echo("Verdict: FAILED. Do not train in this layout. Please paste all of the above into a bug report.")
        raise typer.Exit(1)
    typer.echo("Verdict: passed. Tinsmith computes the right numbers in this layout.")


def _read_as_serve(context: typer.Context) -> dict[str, Any]:
    """The other flags. One that `serve` would refuse is refused, since a typo would leave another layout checked."""
    root: Any = context.find_root()
    serve = root.command.get_command(root, "serve")
    return dict(serve.make_context("check", list(context.args), parent=root).params)
