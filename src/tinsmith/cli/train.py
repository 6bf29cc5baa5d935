"""`tinsmith train`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    config: Annotated[Path, typer.Argument(help="A TOML file, such as examples/grpo_arithmetic.toml.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as seed=1 or actor.learning_rate=1e-5.")
    ] = None,
) -> None:
    """Train with PPO or GRPO, on a server of its own or at server.url. Run it again to resume."""
    from rich.console import Console

    from tinsmith.rl.config import load_config

    settings = load_config(config, overrides or ())  # Before the SDK's slow import, so that a typo is named at once.

    from tinsmith.rl.run import train

    train(settings, Console(markup=False, highlight=False, soft_wrap=True))
