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
from tinsmith.families import read_description
from tinsmith.rl import rewards
from tinsmith.rl.checkpoints import Checkpoints, State
from tinsmith.rl.config import Config
from tinsmith.rl.dashboard import DashboardLog
from tinsmith.rl.learners import Metrics
from tinsmith.rl.problems import Problem, read_problems
from tinsmith.rl.progress import track_steps
from tinsmith.rl.prompts import Chat, Prompt, encode_prompts
from tinsmith.rl.report import Report, check_loggers
from tinsmith.rl.revisions import Revisions
from tinsmith.rl.servers import Connection, open_server
from tinsmith.rl.trainer import Task, Trainer, timed

HEADLINES = {
    "reward/mean": "reward",
    "length/reply_mean": "reply tokens",
    "kl/reference": "KL",
    "critic/loss": "value loss",
    "validation/reward": "validation reward",
    "time/step": "seconds",
}
"""The metrics that are printed after each step, with their labels."""
SECONDS_BETWEEN_CHECKPOINTS = 15 * 60


def train(config: Config, console: Console) -> None:
    """Run, or resume, what the config describes. All that can be checked is checked before a model loads."""
    check_loggers(config)
    train_problems = _read_checked(config.data.train, config)
    validation_problems = _read_checked(config.data.validation, config)
    reward = config.reward
    if reward.file:
        score = rewards.function_scorer(Path(reward.file), reward.function)
    else:
        score = rewards.rule_scorer(reward.rule)
    earlier = Checkpoints(config).latest({})
    revisions = Revisions(earlier.identity if earlier else {})
    commit = revisions.resolve(config.model, config.revision)
    chat = Chat(config.model, config.data.chat_template, revision=commit)
    reward_commit = revisions.resolve(reward.model, reward.revision) if reward.model else None
    reward_chat = _reward_chat(reward.model, reward.chat_template, reward_commit) if reward.model else None

    training = encode_prompts(train_problems, chat, config.data)
    validation = encode_prompts(validation_problems, chat, config.data)
    _check_context(config, chat, [*training, *validation])
    overlong = len(train_problems) + len(validation_problems) - len(training) - len(validation)
    validation = validation[: config.validation.max_prompts]
    console.print(
        f"{len(training)} training and {len(validation)} validation prompts; "
        f"{overlong} left out for having over {config.data.max_prompt_tokens} tokens."
    )

    identity = _identity(config, training)
    with ExitStack() as stack:
        stack.enter_context(_lock_folder(config.output_dir))
        state = Checkpoints(config).latest(identity)
        if state is None:
            state = State(run_id=uuid.uuid4().hex, identity=identity, kl_coefficient=config.kl.coefficient)
        state = replace(state, identity=identity | revisions.commits)
        if state.step >= config.steps:
            console.print(f"{config.output_dir} has already reached step {state.step}; raise steps to go on.")
            return
        resuming = state.step > 0
        if not resuming and (config.output_dir / "metrics.jsonl").exists():
            console.print(f"The earlier run in {config.output_dir} left no checkpoint, so this one starts again.")

        with console.status("Loading the model", spinner="line"):
            if reward.model and reward_chat:
                reward_server = stack.enter_context(open_server(reward.model, reward.server, None, _pin(reward_commit)))
                score = rewards.model_scorer(reward_server.service, reward.model, reward_chat)
            flags = _pin(commit)
            if not resuming:  # Nothing is used of what an earlier attempt has left on the server.
                flags.append("--allow-other-base")
            server = stack.enter_context(open_server(config.model, config.server, config.output_dir / "server", flags))
            trainer = Trainer(config, Task(chat, training, validation, score), server.service, state)

        first_step = state.step + 1 if resuming else 0
        run = Run(trainer, server, Report(config, state.run_id, first_step, stack), console)
        if resuming:
            console.print(f"Resuming after step {state.step}.")
        else:
            run.begin({"data/train_prompts": len(training), "data/overlong_prompts": overlong})
        for step in stack.enter_context(track_steps(console, state.step, config.steps)):
            run.step(replace(state, step=step))
    console.print(f"Metrics, rollouts, curves and checkpoints are in {config.output_dir}.")


class Run:
    """Takes the trainer's steps, and does what goes on around them: validation, checkpoints and logs."""

    def __init__(self, trainer: Trainer, server: Connection, report: Report, console: Console) -> None:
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
            metrics |= self._validate(0)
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
        if not self._trainer.task.validation:
            return {}
        metrics, examples = self._trainer.validate()
        self._log_rollouts(step, examples)
        return metrics

    def _save(self, state: State) -> State:
        trainer = self._trainer
        paths = self._checkpoints.save(state.step, trainer.models, self._rest)
        return replace(state, models=paths, kl_coefficient=trainer.kl_coefficient, rollouts=trainer.rollouts_ahead())

    def _log_rollouts(self, step: int, examples: list[dict[str, Any]]) -> None:
        self._report.rollouts(step, examples)
        self._dashboard.rollouts(examples)

    def _log(self, step: int, metrics: Metrics) -> None:
        self._report.metrics(step, metrics)
        self._dashboard.metrics(step, metrics)
        shown = [f"{label} {metrics[name]:.3g}" for name, label in HEADLINES.items() if name in metrics]
        if shown:
            self._console.print(f"Step {step}: {', '.join(shown)}")


def _read_checked(files: Sequence[str], config: Config) -> list[Problem]:
    """Where a rule gives the reward, an answer that is not a number is refused here."""
    problems = read_problems(files, config.data, answers=not config.reward.model)
    if not (config.reward.model or config.reward.file):
        for problem in problems:
            rewards.expected_number(problem)
    return problems


def _pin(commit: str | None) -> list[str]:
    """The flags that hold a server to a commit."""
    return ["--revision", commit] if commit else []


def _reward_chat(model: str, template: str | None, revision: str | None) -> Chat:
    chat = Chat(model, template, "reward.chat_template", revision)
    if not read_description(chat.folder).classifier:
        raise UserError(f"reward.model must be a sequence-classification model, and {model} is a language model.")
    return chat


def _check_context(config: Config, chat: Chat, prompts: Sequence[Prompt]) -> None:
    longest = max(prompts, key=lambda prompt: len(prompt.tokens))
    context = read_description(chat.folder).context_length
    if len(longest.tokens) + config.rollout.max_tokens >= context:
        raise UserError(
            f"The {len(longest.tokens)} tokens of {longest.problem.where} and a reply of {config.rollout.max_tokens} "
            f"must stay below the model's context of {context}; lower data.max_prompt_tokens or rollout.max_tokens."
        )


def _identity(config: Config, prompts: Sequence[Prompt]) -> dict[str, Any]:
    """What must stay the same for a run to be resumed. It is stored in `state.json`, keys and all."""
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
