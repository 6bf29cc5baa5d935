"""A whole run of `tinsmith train`: check everything, start or reach the servers, resume, and take the steps."""

import fcntl
import math
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from tinsmith.errors import UserError
from tinsmith.rl import starting, stopping
from tinsmith.rl.algorithm import Algorithm, Job, Metrics, timed
from tinsmith.rl.checkpoints import Checkpoints, State
from tinsmith.rl.config.reinforcement import Config
from tinsmith.rl.config.shared import RunConfig
from tinsmith.rl.config.supervised import DpoConfig, SftConfig
from tinsmith.rl.dashboard import DashboardLog
from tinsmith.rl.leftovers import kill_orphaned_server, replacing_session
from tinsmith.rl.progress import track_steps
from tinsmith.rl.report import Report, check_loggers
from tinsmith.rl.results import SERVER_FOLDER, describe_result, find_result
from tinsmith.rl.revisions import Revisions
from tinsmith.rl.rl_job import RlJob
from tinsmith.rl.servers import Connection, open_server, pin
from tinsmith.rl.supervised.job import SupervisedJob

JOBS: dict[type[RunConfig], Callable[[Any, Revisions, Console], Job]] = {
    SftConfig: SupervisedJob,
    DpoConfig: SupervisedJob,
    Config: RlJob,
}
"""What prepares a run, for each class of config."""
HEADLINES = {
    "sft/loss": "loss",
    "dpo/loss": "loss",
    "dpo/accuracy": "accuracy",
    "dpo/margin": "margin",
    "validation/loss": "validation loss",
    "validation/accuracy": "validation accuracy",
    "validation/margin": "validation margin",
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
CHECK_ROWS = "data.check_rows"
"""A key of a state's `identity`, which the first release did not write."""


def train(config: RunConfig, console: Console) -> None:
    """Run, or resume, what the config describes. All that can be checked is checked before a model loads.

    After Ctrl-C or SIGTERM, it saves the last finished step and raises `Stopped`.
    """
    check_loggers(config)
    identity = _identity(config)
    earlier = Checkpoints(config).latest(identity)
    config = _with_rows_checked_as_before(config, earlier)
    config = _with_whole_start(config, earlier)
    revisions = Revisions(earlier.identity if earlier else {})
    job = JOBS[type(config)](config, revisions, console)
    commit = revisions.resolve(config.model, config.revision)
    console.print(job.plan.summary)
    steps = config.steps or _steps_of_epochs(config, job.plan.steps_per_epoch, console)

    identity |= job.plan.identity
    with ExitStack() as stack:
        stack.enter_context(_lock_folder(config.output_dir))
        state = Checkpoints(config).latest(identity)
        if state is None:
            state = State(run_id=uuid.uuid4().hex, identity=identity, kl_coefficient=0.0)
        state = replace(state, identity=identity | revisions.commits | {CHECK_ROWS: config.data.check_rows})
        if not config.server.url:  # The server at a URL may well keep its state in this folder.
            kill_orphaned_server(config.output_dir / SERVER_FOLDER)
        if state.step >= steps:
            length = "steps" if config.steps else "epochs"
            console.print(f"{config.output_dir} has already reached step {state.step}; raise {length} to go on.")
            console.print(describe_result(find_result(config.output_dir)))
            return
        resuming = state.step > 0
        if not resuming and (config.output_dir / "metrics.jsonl").exists():
            console.print(f"The earlier run in {config.output_dir} left no checkpoint, so this one starts again.")

        with console.status("Loading the model", spinner="line"):
            job.open_other_servers(stack)
            server = _open_own_server(config, commit, resuming, stack)
            if config.start_from and not resuming:
                state = replace(state, start=starting.keep_start(config, server, console.print))
            trainer = job.start(server, state, steps)

        first_step = state.step + 1 if resuming else 0
        for line in server.device_report:
            console.print(line)
        run = Run(trainer, server, Report(trainer.config, state.run_id, first_step, stack), console)
        if resuming:
            console.print(f"Resuming after step {state.step}.")
        else:
            run.begin(job.plan.metrics)
        with track_steps(console, state.step, steps) as numbers:
            run.take_steps(state, numbers)
    console.print(f"Metrics, curves and checkpoints are in {config.output_dir}.")
    console.print(describe_result(find_result(config.output_dir)))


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
        self._unsaved: State | None = None
        """That after the last finished step, unless a checkpoint has it."""

    def begin(self, metrics: Metrics) -> None:
        """Log step 0, which is the model before any training."""
        if self._config.validation.before_training:
            metrics = metrics | self._validate(0)
        self._log(0, metrics)

    def take_steps(self, state: State, numbers: Iterable[int]) -> None:
        """After a signal, save the last finished step and raise `Stopped`."""
        finished = state.step
        with stopping.catching_signals():
            try:
                for step in numbers:
                    stopping.raise_if_stopped()
                    self.step(replace(state, step=step))
                    finished = step
            except stopping.Stopped:
                if self._unsaved:
                    self._commit(self._save(self._unsaved))
                where = f"after step {finished}, which is saved" if finished else "before the first step had finished"
                self._console.print(f"Stopped {where}. Run the same command again to go on.")
                raise

    def step(self, state: State) -> None:
        step = state.step
        times: Metrics = {}
        with timed(times, "step"):
            metrics, examples = self._trainer.step(step)
            state = self._trainer.save(state)
            self._log_rollouts(step, examples)
            if step == self._config.steps:
                with stopping.postponed():
                    metrics |= self._validate(step)
            elif self._is_due(step, self._config.validation.every):
                with suppress(stopping.Stopped):  # The step has finished all the same, and the next will not begin.
                    metrics |= self._validate(step)
            saving = self._is_checkpoint_due(step)
            if saving:
                with timed(times, "checkpoint"):
                    state = self._save(state)
        self._log(step, metrics | times)
        self._unsaved = state
        # The checkpoint counts only from here, so that no step is resumed after without having been logged.
        if saving:
            self._commit(state)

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
        return replace(state, models=paths)

    def _commit(self, state: State) -> None:
        self._checkpoints.commit(state, self._rest)
        self._last_saved_at = time.monotonic()
        self._unsaved = None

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
    start = config.start_from
    if start and not start.startswith(starting.TINKER):
        start = Path(start).name
    return {
        "model": Path(config.model).name,
        "algorithm": config.algorithm,
        "start_from": start,
        "seed": config.seed,
        "actor.lora_rank": config.actor.lora_rank,
        "data.shuffle": config.data.shuffle,
    }


def _with_rows_checked_as_before(config: RunConfig, earlier: State | None) -> RunConfig:
    """Whether all rows are checked decides their order. The first release checked all, however many they were."""
    if earlier is None or "check_rows" in config.data.model_fields_set:
        return config
    data = config.data.model_copy(update={"check_rows": earlier.identity.get(CHECK_ROWS, sys.maxsize)})
    return config.model_copy(update={"data": data})


def _with_whole_start(config: RunConfig, earlier: State | None) -> RunConfig:
    """A run that starts from a whole model has that as its base model, and so as its reference."""
    if not config.start_from:
        return config
    if earlier is None:
        starting.check_start(config)
        with _lock_folder(config.output_dir):
            starting.write_whole_start(config)
    folder = config.output_dir / starting.START_FOLDER
    is_whole = earlier.start is None if earlier else folder.exists()
    if not is_whole:
        return config
    return config.model_copy(update={"model": str(folder.resolve()), "revision": None, "start_from": None})


def _steps_of_epochs(config: RunConfig, steps_per_epoch: float, console: Console) -> int:
    assert config.epochs
    steps = max(math.ceil(round(config.epochs * steps_per_epoch, 6)), 1)
    console.print(f"With epochs = {config.epochs:g}, the run ends after step {steps}.")
    return steps


def _open_own_server(config: RunConfig, commit: str | None, resuming: bool, stack: ExitStack) -> Connection:
    state_dir = config.output_dir / SERVER_FOLDER
    flags = pin(commit)
    # An earlier attempt may have had other base weights, and nothing of it is used. But the flag would also let
    # start_from be an adapter for other weights.
    if state_dir.exists() and not resuming and not config.start_from:
        flags.append("--allow-other-base")
    server = stack.enter_context(open_server(config.model, config.server, state_dir, flags))
    stack.enter_context(replacing_session(server, config.output_dir))
    return server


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
