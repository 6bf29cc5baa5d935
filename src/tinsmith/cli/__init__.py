"""The command line. Each module here defines `command`, and imports what is heavy only when that runs."""

import importlib
import io
import pkgutil
import sys
from typing import Annotated

import typer

from tinsmith.errors import UserError


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        typer.echo(f"tinsmith {metadata.version('tinsmith')}")
        raise typer.Exit


def _tinsmith(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """A self-hosted server for post-training language models through the Tinker SDK."""


def main() -> None:
    if sys.platform == "win32":
        sys.exit("tinsmith: Windows is not supported; run this under WSL.")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Text that the locale cannot encode is escaped, as on stderr.
        sys.stdout.reconfigure(errors="backslashreplace")
    app = typer.Typer(callback=_tinsmith, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for module in pkgutil.iter_modules(__path__):
        loaded = importlib.import_module(f"{__name__}.{module.name}")
        if isinstance(loaded.command, typer.Typer):
            app.add_typer(loaded.command, name=module.name)
        else:
            app.command(module.name, context_settings=getattr(loaded, "CONTEXT_SETTINGS", None))(loaded.command)
    try:
        app(prog_name="tinsmith")
    except UserError as error:
        sys.exit(f"tinsmith: {error}")
