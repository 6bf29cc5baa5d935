"""A whole run of `tinsmith train`: check everything, start or reach the servers, resume, and take the steps."""

import fcntl
import hashlib
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from tinsmith.errors import UserError
from tinsmith.rl import rewards
from tinsmith.rl.checkpoints import Checkpoints, State
from tinsmith.rl.config import Config
from tinsmith.rl.learners import Metrics
from tinsmith.rl.problems import Problem, read_problems
from tinsmith.rl.progress import track_steps
from tinsmith.rl.prompts import Chat, Prompt, encode_prompts
from tinsmith.rl.report import Report, check_loggers
from tinsmith.rl.servers import Connection, open_server
from tinsmith.rl.trainer import Task, Trainer, timed
from tinsmith.weights.architecture import read_architecture

HEADLINES = {
    "reward/mean": "reward",
    "length/reply_mean": "reply tokens",
    "kl/reference": "KL",
    "critic/loss": "value loss",
    "validation/reward": "validation reward",
    "time/step": "seconds",
}
SECONDS_BETWEEN_CHECKPOINTS = 15 * 60


def train(config: Config, console: Console) -> None:
    check_loggers(config)
    problems = [_read(files, config) for files in (config.data.train, config.data.validation)]
    reward = config.reward
    score = rewards.function_scorer(Path(reward.file), reward.function) if reward.file else None
    chat = Chat(config.model, config.data.chat_template)
    judge = _reward_chat(reward.model, reward.chat_template) if reward.model else None
    training, validation = (encode_prompts(some, chat, config.data) for some in problems)
    _check_context(config, chat, [*training, *validation])
    counts = {"data/train_prompts": len(training), "data/overlong_prompts": sum(map(len, problems))}
    counts["data/overlong_prompts"] -= len(training) + len(validation)
    validation = validation[: config.validation.max_prompts]
    console.print(
        f"{len(training)} training and {len(validation)} validation prompts; "
        f"{counts['data/overlong_prompts']} left out for having over {config.data.max_prompt_tokens} tokens."
    )
    identity = _identity(config, training)
    with ExitStack() as stack:
        stack.enter_context(_claim(config.output_dir))
        state = Checkpoints(config).latest(identity) or State(uuid.uuid4().hex, identity, config.kl.coefficient)
        if state.step >= config.steps:
            console.print(f"{config.output_dir} has already reached step {state.step}; raise steps to go on.")
            return
        if not state.step and (config.output_dir / "metrics.jsonl").exists():
            console.print(f"The earlier run in {config.output_dir} left no checkpoint, so this one starts again.")
        with console.status("Loading the model", spinner="line"):
            if reward.model and judge:
                service = stack.enter_context(open_server(reward.model, reward.server)).service
                score = rewards.model_scorer(service, reward.model, judge)
            server = stack.enter_context(open_server(config.model, config.server, config.output_dir / "server"))
            task = Task(chat, training, validation, score or rewards.rule_scorer(reward.rule))
            trainer = Trainer(config, task, server.service, state)
        report = Report(config, state.run_id, state.step + 1 if state.step else 0, stack)
        run = Run(trainer, server, report, console)
        if state.step:
            console.print(f"Resuming after step {state.step}.")
        else:
            run.begin(dict(counts))
        for step in stack.enter_context(track_steps(console, state.step, config.steps)):
            run.step(replace(state, step=step))
    console.print(f"Metrics, rollouts, curves and checkpoints are in {config.output_dir}.")


class Run:
    """What goes on around the trainer's steps: validation, checkpoints and logs."""

    def __init__(self, trainer: Trainer, server: Connection, report: Report, console: Console) -> None:
        self._trainer, self._rest, self._report, self._console = trainer, server.rest, report, console
        self._config = trainer.config
        self._checkpoints = Checkpoints(trainer.config)
        self._saved = time.monotonic()

    def begin(self, metrics: Metrics) -> None:
        if self._config.validation.before_training:
            metrics |= self._validate(0)
        self._log(0, metrics)

    def step(self, state: State) -> None:
        step, config, metrics = state.step, self._config, Metrics()
        with timed(metrics, "step"):
            measured, examples = self._trainer.step(step)
            self._report.rollouts(step, examples)
            if self._due(step, config.validation.every):
                measured |= self._validate(step)
            if saving := self._checkpoint_due(step):
                with timed(metrics, "checkpoint"):
                    state = self._save(state)
        self._log(step, measured | metrics)
        if saving:  # Only now, so that no step is resumed after without having been logged.
            self._checkpoints.commit(state, self._rest)
            self._saved = time.monotonic()

    def _checkpoint_due(self, step: int) -> bool:
        every = self._config.checkpoint.every
        overdue = every is None and time.monotonic() - self._saved > SECONDS_BETWEEN_CHECKPOINTS
        return overdue or self._due(step, every or 0)

    def _due(self, step: int, every: int) -> bool:
        return step == self._config.steps or (every > 0 and step % every == 0)

    def _validate(self, step: int) -> Metrics:
        if not self._trainer.task.validation:
            return {}
        metrics, examples = self._trainer.validate()
        self._report.rollouts(step, examples)
        return metrics

    def _save(self, state: State) -> State:
        trainer = self._trainer
        paths = self._checkpoints.save(state.step, trainer.models, self._rest)
        return replace(state, models=paths, kl_coefficient=trainer.kl_coefficient, rollouts=trainer.rollouts_ahead())

    def _log(self, step: int, metrics: Metrics) -> None:
        self._report.metrics(step, metrics)
        if shown := [f"{label} {metrics[name]:.3g}" for name, label in HEADLINES.items() if name in metrics]:
            self._console.print(f"Step {step}: {', '.join(shown)}")


def _read(files: Sequence[str], config: Config) -> list[Problem]:
    problems = read_problems(files, config.data, answers=not config.reward.model)
    if not (config.reward.model or config.reward.file):
        for problem in problems:
            rewards.expected_number(problem)
    return problems


def _reward_chat(model: str, template: str | None) -> Chat:
    chat = Chat(model, template, "reward.chat_template")
    if not read_architecture(chat.folder).classifier:
        raise UserError(f"reward.model must be a sequence-classification model, and {model} is a language model.")
    return chat


def _check_context(config: Config, chat: Chat, prompts: Sequence[Prompt]) -> None:
    longest, context = (
        max(prompts, key=lambda prompt: len(prompt.tokens)),
        read_architecture(chat.folder).context_length,
    )
    if len(longest.tokens) + config.rollout.max_tokens >= context:
        raise UserError(
            f"The {len(longest.tokens)} tokens of {longest.problem.where} and a reply of {config.rollout.max_tokens} "
            f"must stay below the model's context of {context}; lower data.max_prompt_tokens or rollout.max_tokens."
        )


def _identity(config: Config, prompts: Sequence[Prompt]) -> dict[str, Any]:
    digest = hashlib.sha256()
    for prompt in prompts:
        digest.update(repr(prompt.tokens).encode())
    return {
        "model": Path(config.model).name,
        "algorithm": config.algorithm,
        "seed": config.seed,
        "actor.lora_rank": config.actor.lora_rank,
        "critic.lora_rank": config.critic.lora_rank,
        "data.shuffle": config.data.shuffle,
        "rollout.prompts_per_step": config.rollout.prompts_per_step,
        "rollout.samples_per_prompt": config.rollout.samples_per_prompt,
        "set of training prompts": f"{len(prompts)} with the digest {digest.hexdigest()[:12]}",
    }


@contextmanager
def _claim(folder: Path) -> Iterator[None]:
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
