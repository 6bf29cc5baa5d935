"""`tinsmith keys`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tinsmith.api.keys import KeyFile

command = typer.Typer(help="Create, list and revoke API keys. A running server follows at once.", no_args_is_help=True)
File = Annotated[Path, typer.Option("--api-keys", metavar="FILE", help="The file that `serve --api-keys` is given.")]


@command.command()
def create(
    user: Annotated[str, typer.Argument(help="Keys of one user share their runs and checkpoints.")],
    file: File,
    note: Annotated[str, typer.Option(help="What the key is for.")] = "",
) -> None:
    """Print a new key. Only its hash is stored."""
    print(KeyFile(file).create(user, note))
    print(f"This is {user}'s new key. It cannot be shown again.", file=sys.stderr)


@command.command("list")
def list_keys(file: File) -> None:
    """Show each key's id, user and state."""
    rows = [("ID", "USER", "CREATED", "STATE", "NOTE")]
    for key in KeyFile(file).read():
        state = "revoked" if key.revoked else "active"
        rows.append((str(key.id), key.user, key.created, state, key.note))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(cells).rstrip())


@command.command()
def revoke(key_id: Annotated[int, typer.Argument(metavar="ID", help="As `list` shows it.")], file: File) -> None:
    """Make a key invalid."""
    key = KeyFile(file).revoke(key_id)
    print(f"Revoked key {key_id} of {key.user}.")
