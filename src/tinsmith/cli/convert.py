"""`tinsmith convert`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    model: Annotated[str, typer.Argument(help="A Hugging Face hub name or folder.")],
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit of a hub model.", show_default="main")
    ] = None,
) -> None:
    """Turn a Hugging Face model into a sharded Megatron checkpoint, which `serve` can start from in any layout."""
    from tinsmith.backends.megatron import convert

    convert(model, folder, revision)
    print(f"Wrote {folder}. Serve it with: tinsmith serve --backend megatron --base-model {folder}")
