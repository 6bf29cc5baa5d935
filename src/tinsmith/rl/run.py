"""A whole run of `tinsmith train`: check everything, start or reach the servers, resume, and take the steps."""

import fcntl
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from tinsmith.errors import UserError
from tinsmith.rl.algorithm import Algorithm, Job, Metrics, timed
from tinsmith.rl.checkpoints import Checkpoints, State
from tinsmith.rl.config.reinforcement import Config
from tinsmith.rl.config.shared import RunConfig
from tinsmith.rl.dashboard import DashboardLog
from tinsmith.rl.progress import track_steps
from tinsmith.rl.report import Report, check_loggers
from tinsmith.rl.revisions import Revisions
from tinsmith.rl.rl_job import RlJob
from tinsmith.rl.servers import Connection, open_server, pin

JOBS: dict[type[RunConfig], Callable[[Any, Revisions, Console], Job]] = {Config: RlJob}
"""What prepares a run, for each class of config."""
HEADLINES = {
    "reward/mean": "reward",
    "length/reply_mean": "reply tokens",
    "kl/reference": "KL",
    "kl/teacher": "KL to the teacher",
    "episodes/tool_calls": "tool calls",
    "critic/loss": "value loss",
    "validation/teacher_kl": "validation KL",
    "validation/reward": "validation reward",
    "time/step": "seconds",
}
"""The metrics that are printed after each step, with their labels."""
SECONDS_BETWEEN_CHECKPOINTS = 15 * 60


def train(config: RunConfig, console: Console) -> None:
    """Run, or resume, what the config describes. All that can be checked is checked before a model loads."""
    check_loggers(config)
    earlier = Checkpoints(config).latest({})
    revisions = Revisions(earlier.identity if earlier else {})
    job = JOBS[type(config)](config, revisions, console)
    commit = revisions.resolve(config.model, config.revision)
    console.print(job.plan.summary)

    identity = _identity(config) | job.plan.identity
    with ExitStack() as stack:
        stack.enter_context(_lock_folder(config.output_dir))
        state = Checkpoints(config).latest(identity)
        if state is None:
            state = State(run_id=uuid.uuid4().hex, identity=identity, kl_coefficient=0.0)
        state = replace(state, identity=identity | revisions.commits)
        if state.step >= config.steps:
            console.print(f"{config.output_dir} has already reached step {state.step}; raise steps to go on.")
            return
        resuming = state.step > 0
        if not resuming and (config.output_dir / "metrics.jsonl").exists():
            console.print(f"The earlier run in {config.output_dir} left no checkpoint, so this one starts again.")

        with console.status("Loading the model", spinner="line"):
            job.open_other_servers(stack)
            flags = pin(commit)
            if not resuming:  # Nothing is used of what an earlier attempt has left on the server.
                flags.append("--allow-other-base")
            server = stack.enter_context(open_server(config.model, config.server, config.output_dir / "server", flags))
            trainer = job.start(server, state, config.steps)

        first_step = state.step + 1 if resuming else 0
        run = Run(trainer, server, Report(config, state.run_id, first_step, stack), console)
        if resuming:
            console.print(f"Resuming after step {state.step}.")
        else:
            run.begin(job.plan.metrics)
        for step in stack.enter_context(track_steps(console, state.step, config.steps)):
            run.step(replace(state, step=step))
    console.print(f"Metrics, rollouts, curves and checkpoints are in {config.output_dir}.")


class Run:
    """Takes the trainer's steps, and does what goes on around them: validation, checkpoints and logs."""

    def __init__(self, trainer: Algorithm, server: Connection, report: Report, console: Console) -> None:
        self._trainer = trainer
        self._config = trainer.config
        self._rest = server.rest
        self._report = report
        self._console = console
        assert server.http
        self._dashboard = DashboardLog(server.http, str(trainer.models["actor"].model_id), console)
        self._checkpoints = Checkpoints(trainer.config)
        self._last_saved_at = time.monotonic()

    def begin(self, metrics: Metrics) -> None:
        """Log step 0, which is the model before any training."""
        if self._config.validation.before_training:
            metrics = metrics | self._validate(0)
        self._log(0, metrics)

    def step(self, state: State) -> None:
        step = state.step
        times: Metrics = {}
        with timed(times, "step"):
            metrics, examples = self._trainer.step(step)
            self._log_rollouts(step, examples)
            if self._is_due(step, self._config.validation.every):
                metrics |= self._validate(step)
            saving = self._is_checkpoint_due(step)
            if saving:
                with timed(times, "checkpoint"):
                    state = self._save(state)
        self._log(step, metrics | times)
        # The checkpoint counts only from here, so that no step is resumed after without having been logged.
        if saving:
            self._checkpoints.commit(state, self._rest)
            self._last_saved_at = time.monotonic()

    def _is_checkpoint_due(self, step: int) -> bool:
        every = self._config.checkpoint.every
        if every is not None:
            return self._is_due(step, every)
        return step == self._config.steps or time.monotonic() - self._last_saved_at > SECONDS_BETWEEN_CHECKPOINTS

    def _is_due(self, step: int, every: int) -> bool:
        """The last step always is. With `every` 0, no other."""
        return step == self._config.steps or (every > 0 and step % every == 0)

    def _validate(self, step: int) -> Metrics:
        metrics, examples = self._trainer.validate()
        self._log_rollouts(step, examples)
        return metrics

    def _save(self, state: State) -> State:
        paths = self._checkpoints.save(state.step, self._trainer.models, self._rest)
        return self._trainer.save(replace(state, models=paths))

    def _log_rollouts(self, step: int, examples: list[dict[str, Any]]) -> None:
        self._report.rollouts(step, examples)
        self._dashboard.rollouts(examples)

    def _log(self, step: int, metrics: Metrics) -> None:
        self._report.metrics(step, metrics)
        self._dashboard.metrics(step, metrics)
        shown = [f"{label} {metrics[name]:.3g}" for name, label in HEADLINES.items() if name in metrics]
        if shown:
            self._console.print(f"Step {step}: {', '.join(shown)}")


def _identity(config: RunConfig) -> dict[str, Any]:
    """What must stay the same for any run to be resumed. It is stored in `state.json`, keys and all."""
    return {
        "model": Path(config.model).name,
        "algorithm": config.algorithm,
        "seed": config.seed,
        "actor.lora_rank": config.actor.lora_rank,
        "data.shuffle": config.data.shuffle,
    }


@contextmanager
def _lock_folder(folder: Path) -> Iterator[None]:
    """Hold the output folder against a second run, which would cut short the logs and delete the checkpoints."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("w") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock, not held by a reward's forked workers.
            except (BlockingIOError, PermissionError):
                raise UserError(f"Another run is using {folder}; stop it, or choose another output_dir.") from None
            yield
    except OSError as error:
        raise UserError(f"The run in {folder} cannot go on: {error}.") from None
