"""`tinsmith demo`."""

from typing import Annotated, Literal

import typer


def command(
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Picks the sums, the adapter and the samples.")] = 0,
    quantize: Annotated[Literal["fp8", "nf4"] | None, typer.Option(help="As for `serve`.")] = None,
) -> None:
    """Start a server and teach a small model to add, by RL through the SDK. Needs no GPU."""
    from rich.console import Console

    from tinsmith.rl.demo import run_demo

    run_demo(seed, Console(markup=False, highlight=False), quantize)
