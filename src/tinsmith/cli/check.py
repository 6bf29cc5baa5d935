"""`tinsmith check`."""

import shlex
from typing import Annotated, Literal

import typer
from typer import Option

from tinsmith.backends import BackendName

CONTEXT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
"""So that a whole `tinsmith serve` command can be pasted."""


def command(
    context: typer.Context,
    base_model: Annotated[list[str], Option(metavar="[NAME=]SOURCE", help="Only its config is read.")],
    backend: Annotated[BackendName, Option(help="The trainer.")] = "fsdp",
    backend_config: Annotated[str, Option(metavar="JSON", help="Parallel layout and batch sizes.")] = "{}",
    dtype: Literal["bfloat16", "float32"] | None = None,
    device: Literal["auto", "cuda", "cpu"] = "auto",
    revision: str | None = None,
    timeout: Annotated[float, Option(min=1, help="Seconds without an answer that count as a hang.")] = 300,
    quantize: Literal["fp8", "nf4"] | None = None,
) -> None:
    """Train, sample and recover a tiny model in your layout, and compare it with a float32 run on the CPU."""
    from tinsmith.check.run import check_model, describe_software
    from tinsmith.launch import split_base_model
    from tinsmith.protocol.settings import BackendConfig

    config = BackendConfig.parse(backend_config)
    flags = ["--backend", backend, "--backend-config", backend_config, "--device", device]
    if dtype:
        flags += ["--dtype", dtype]
    if quantize:
        flags += ["--quantize", quantize]
    for line in describe_software():
        typer.echo(line)
    typer.echo(f"Checking {shlex.join(flags)}")
    if context.args:
        typer.echo(f"NOT CHECKED: {shlex.join(context.args)}")

    all_agree = True
    for argument in base_model:
        _, source = split_base_model(argument)
        all_agree &= check_model(source, revision, config, flags, timeout, typer.echo, quantize)
    if not all_agree:
        typer.echo("Verdict: FAILED. Do not train in this layout. Please paste all of the above into a bug report.")
        raise typer.Exit(1)
    typer.echo("Verdict: passed. Tinsmith computes the right numbers in this layout.")
