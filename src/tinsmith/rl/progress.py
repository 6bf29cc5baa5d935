"""A progress bar with the time left."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)


@contextmanager
def track_steps(console: Console, done: int, steps: int) -> Iterator[Iterator[int]]:
    """The steps after `done`, counted from 1. What the console prints meanwhile appears above the bar."""
    columns: list[str | ProgressColumn] = [
        "Training",
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        "elapsed,",
        TimeRemainingColumn(),
        "left",
    ]
    # The default window for the estimate is half a minute, which may not hold one step.
    with Progress(*columns, console=console, speed_estimate_period=3600, refresh_per_second=2) as bar:
        task = bar.add_task("", total=steps, completed=done)
        bar.advance(task, 0)

        def count() -> Iterator[int]:
            for step in range(done + 1, steps + 1):
                yield step
                bar.advance(task)

        yield count()
