"""What a run leaves for people: metrics, sample rollouts, a plot, and TensorBoard or Weights & Biases."""

import importlib.util
import json
import math
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tinsmith.errors import UserError
from tinsmith.rl.config.shared import RunConfig

VERSION = 1
CURVES = {
    "Loss": ("sft/loss", "dpo/loss", "validation/loss"),
    "Accuracy": ("dpo/accuracy", "validation/accuracy"),
    "Margin": ("dpo/margin", "validation/margin"),
    "Reward": ("reward/mean", "validation/reward"),
    "KL": ("kl/reference", "actor/kl"),
    "KL to the teacher": ("kl/teacher", "validation/teacher_kl"),
    "Entropy": ("actor/entropy",),
    "Groups without an advantage": ("groups/no_advantage_fraction",),
    "Clip fraction": ("actor/clip_fraction", "critic/clip_fraction"),
    "Value loss": ("critic/loss",),
    "Gradient norm": ("actor/grad_norm", "critic/grad_norm"),
    "Reply tokens": ("length/reply_mean", "length/reply_max"),
    "Seconds": ("time/step", "time/rollout", "time/update"),
}
"""The panels of `curves.png`, and the metrics in each."""
SECONDS_BETWEEN_PLOTS = 60
_PANELS_PER_ROW = 3


def check_loggers(config: RunConfig) -> None:
    """Refuse a logger whose package is not installed."""
    loggers = {"tensorboard": config.logging.tensorboard, "wandb": config.logging.wandb_project}
    for package, wanted in loggers.items():
        if wanted and importlib.util.find_spec(package) is None:
            raise UserError(f"Logging to {package} needs its extra; in Tinsmith's folder, pip install '.[{package}]'.")


class Report:
    """Writes a run's metrics and sample rollouts to its output folder and its loggers, and plots the metrics.

    Opening one drops what an interrupted run logged from `first_step` on, as those steps run again.
    """

    def __init__(self, config: RunConfig, run_id: str, first_step: int, stack: ExitStack) -> None:
        self._folder = config.output_dir
        self._history = _truncate(self._folder / "metrics.jsonl", first_step)
        _truncate(self._folder / "rollouts.jsonl", first_step)
        (self._folder / "config.json").write_text(config.model_dump_json(indent=1), encoding="utf-8")
        self._last_plotted_at = time.monotonic()
        self._loggers: list[Callable[[dict[str, float], int], None]] = []
        if config.logging.tensorboard:
            self._loggers.append(_tensorboard(self._folder / "tensorboard", first_step, stack))
        if config.logging.wandb_project:
            self._loggers.append(_wandb(config, run_id, stack))
        stack.callback(self._plot)

    def metrics(self, step: int, metrics: dict[str, float]) -> None:
        numbers = {name: float(value) for name, value in metrics.items()}
        self._history += _append(self._folder / "metrics.jsonl", step, [numbers])
        for logger in self._loggers:
            logger(numbers, step)
        if time.monotonic() - self._last_plotted_at > SECONDS_BETWEEN_PLOTS:
            self._plot()

    def rollouts(self, step: int, rollouts: Iterable[dict[str, Any]]) -> None:
        _append(self._folder / "rollouts.jsonl", step, rollouts)

    def _plot(self) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        logged = {name for row in self._history for name in row}
        panels = {title: names for title, names in CURVES.items() if logged.intersection(names)}
        if not panels:
            return
        panel_rows = math.ceil(len(panels) / _PANELS_PER_ROW)
        figure = Figure(figsize=(12, 3 * panel_rows), layout="constrained")
        for number, (title, names) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(panel_rows, _PANELS_PER_ROW, number, title=title, xlabel="step")
            for name in names:
                rows = [row for row in self._history if name in row]
                if rows:
                    axes.plot([row["step"] for row in rows], [row[name] for row in rows], marker=".", label=name)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.legend()
        figure.savefig(self._folder / "curves.png")
        self._last_plotted_at = time.monotonic()


def _append(path: Path, step: int, records: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    rows = [{"step": step, **record, "version": VERSION} for record in records]
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    return rows


def _truncate(path: Path, first_step: int) -> list[dict[str, Any]]:
    """Cut a log before `first_step`, or before a line that was left unfinished. Returns the rows that remain."""
    kept = []
    with path.open("a+b") as file:
        file.seek(0)
        size = 0
        for line in file:
            if not line.endswith(b"\n"):
                break
            # A line that a power cut or an editor has spoilt is passed over.
            with suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                if row["step"] >= first_step:
                    break
                kept.append(row)
            size += len(line)
        file.truncate(size)
    return kept


def _tensorboard(folder: Path, first_step: int, stack: ExitStack) -> Callable[[dict[str, float], int], None]:
    from torch.utils.tensorboard import SummaryWriter

    writer = stack.enter_context(SummaryWriter(str(folder), purge_step=first_step, flush_secs=10))

    def log(metrics: dict[str, float], step: int) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    return log


def _wandb(config: RunConfig, run_id: str, stack: ExitStack) -> Callable[[dict[str, float], int], None]:
    import wandb

    try:
        run = wandb.init(
            project=config.logging.wandb_project,
            name=config.output_dir.name,
            id=run_id,
            resume="allow",
            dir=config.output_dir,
            config=config.model_dump(mode="json"),
        )
    except wandb.Error as error:
        raise UserError(f"Weights & Biases did not start: {error}") from None
    stack.enter_context(run)
    return lambda metrics, step: run.log(metrics, step=step, commit=True)
