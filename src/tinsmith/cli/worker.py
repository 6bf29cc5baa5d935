"""`tinsmith worker`."""

from typing import Annotated

import typer


def command(
    coordinator_address: Annotated[str, typer.Option(help="HOST:PORT, as in the server's --backend-config.")],
    num_processes: Annotated[
        int | None, typer.Option(min=1, help="All ranks, the server's included. Default: torchrun's or Slurm's count.")
    ] = None,
    process_id: Annotated[
        int | None, typer.Option(min=1, help="This rank; the server is 0. Default: torchrun's or Slurm's index.")
    ] = None,
) -> None:
    """Join a server as one of its ranks, and again whenever it restarts them. All settings come from the server."""
    import os

    from tinsmith.worker.ranks.joining import join_forever, place_in_group

    rank, size = place_in_group(process_id, num_processes, os.environ)
    if rank == 0:
        typer.echo("Rank 0 runs inside `tinsmith serve`, so this task has nothing to do.", err=True)
        return
    join_forever(coordinator_address, rank, size)
