"""`tinsmith train`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    config: Annotated[
        str, typer.Argument(help="A TOML file, such as examples/sft.toml. Leave it out if the overrides say it all.")
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as seed=1 or actor.learning_rate=1e-5.")
    ] = None,
) -> None:
    """Train by SFT, DPO, distillation or RL, on a server of its own or at server.url. Run it again to resume."""
    from rich.console import Console

    from tinsmith.rl.config import load_config

    file: Path | None = Path(config)
    overrides = overrides or []
    if "=" in str(config) and not Path(config).exists():
        file = None
        overrides = [str(config), *overrides]
    settings = load_config(file, overrides)  # Before the SDK's slow import, so that a typo is named at once.

    from tinsmith.rl.run import train
    from tinsmith.rl.stopping import Stopped

    try:
        train(settings, Console(markup=False, highlight=False, soft_wrap=True))
    except Stopped as stop:
        raise typer.Exit(stop.exit_status) from None
