"""Preparing an RL run: its prompts, its reward, and what can be checked before a model loads."""

from contextlib import ExitStack
from pathlib import Path

from rich.console import Console

from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.rl import rewards
from tinsmith.rl.algorithm import Plan
from tinsmith.rl.checkpoints import State
from tinsmith.rl.collector import Task
from tinsmith.rl.config.reinforcement import Config
from tinsmith.rl.episodes.partners import Environment, Partner, Tools
from tinsmith.rl.judging import Scorer
from tinsmith.rl.problems import Problem
from tinsmith.rl.prompt_sets import read_prompt_sets
from tinsmith.rl.prompts import Chat, Prompt
from tinsmith.rl.revisions import Revisions
from tinsmith.rl.reward_functions import function_scorer
from tinsmith.rl.servers import Connection, open_server, pin
from tinsmith.rl.teacher import TeacherSource
from tinsmith.rl.trainer import Trainer


class RlJob:
    """An RL run whose config and data have been checked."""

    def __init__(self, config: Config, revisions: Revisions, console: Console) -> None:
        self._config = config
        reward = config.reward
        self._uses_rule = config.judges_replies and not (reward.model or reward.file)
        self._score: Scorer | None = None
        if reward.file:
            self._score = function_scorer(
                Path(reward.file), reward.function, reward.kwargs, reward.weights, config.data.answer_column
            )
        elif self._uses_rule:
            self._score = rewards.rule_scorer(reward.rule)
        commit = revisions.resolve(config.model, config.revision)
        variables = config.data.chat_template_kwargs
        self._chat = Chat(config.model, config.data.chat_template, revision=commit, variables=variables)
        self._partner = _partner(config, self._chat)
        self._teacher = TeacherSource(config, revisions, self._chat.folder) if config.algorithm == "distill" else None
        if reward.model:
            self._reward_commit = revisions.resolve(reward.model, reward.revision)
            self._reward_chat = _reward_chat(reward.model, reward.chat_template, self._reward_commit)

        answers = _needs_answers(config, self._partner)
        self._prompts = read_prompt_sets(config, self._chat, answers=answers, check=self._check_answer)
        _check_context(config, self._chat.folder, self._prompts.longest, "model")
        if self._teacher:
            _check_context(config, self._teacher.folder, self._prompts.longest, "teacher")
        for bias in biases(config):
            console.print(f"The gradient is biased: {bias}.")
        identity = {
            "critic.lora_rank": config.critic.lora_rank,
            "rollout.prompts_per_step": config.rollout.prompts_per_step,
            "rollout.samples_per_prompt": config.rollout.samples_per_prompt,
            "kind of episode": type(config.episodes).__name__.lower() if config.episodes else None,
        }
        self.plan = Plan(
            summary=self._prompts.summary,
            metrics=self._prompts.metrics,
            identity=identity | self._prompts.identity,
            steps_per_epoch=len(self._prompts.train) / config.rollout.prompts_per_step,
        )

    def open_other_servers(self, stack: ExitStack) -> None:
        reward = self._config.reward
        if reward.model:
            server = stack.enter_context(open_server(reward.model, reward.server, None, pin(self._reward_commit)))
            self._score = rewards.model_scorer(server.service, reward.model, self._reward_chat)
        if self._teacher:
            self._teacher.open_server(stack)
        if self._partner:
            stack.callback(self._partner.host.close)

    def start(self, server: Connection, state: State, steps: int) -> Trainer:
        config = self._config.model_copy(update={"steps": steps})
        teacher = self._teacher.open(server) if self._teacher else None
        task = Task(self._chat, self._prompts.train, self._prompts.validation, self._score, self._partner, teacher)
        return Trainer(config, task, server.service, state)

    def _check_answer(self, problem: Problem) -> None:
        if self._uses_rule:
            rewards.check_answer(self._config.reward.rule, problem)


def biases(config: Config) -> list[str]:
    """The settings under which the update is not, on average, the gradient of the policy's objective."""
    found = []
    if config.rollout.scoring_temperature != config.rollout.temperature:
        found.append("rollout.temperature is beyond what the losses take, so training scores at temperature 1")
    if config.rollout.top_p < 1:
        found.append("rollout.top_p never draws the unlikely tokens, and nothing corrects for that")
    if config.rollout.top_k:
        found.append("rollout.top_k never draws the unlikely tokens, and nothing corrects for that")
    if config.rollout.ahead:
        found.append("rollout.ahead samples from weights one step old, and the ratio corrects only part of that")
    if config.kl.coefficient and config.kl.apply_to == "loss" and config.kl.estimator == "k1":
        found.append("kl.estimator k1 has no gradient on average in the loss, so it holds nothing back")
    return found


def _needs_answers(config: Config, partner: Partner | None) -> bool:
    if config.judges_replies and not config.reward.model:
        return True
    return isinstance(partner, Environment) and partner.takes_answers


def _partner(config: Config, chat: Chat) -> Partner | None:
    if config.tools:
        return Tools(config.tools, chat)
    if config.environment:
        return Environment(config.environment, chat)
    return None


def _reward_chat(model: str, template: str | None, revision: str | None) -> Chat:
    chat = Chat(model, template, "reward.chat_template", revision)
    if not read_description(chat.folder).classifier:
        raise UserError(f"reward.model must be a sequence-classification model, and {model} is a language model.")
    return chat


def _check_context(config: Config, folder: Path, longest: Prompt, whose: str) -> None:
    context = read_description(folder).context_length
    if len(longest.tokens) + config.rollout.max_tokens >= context:
        raise UserError(
            f"The {len(longest.tokens)} tokens of {longest.problem.where} and a reply of {config.rollout.max_tokens} "
            f"must stay below the {whose}'s context of {context}; lower data.max_prompt_tokens or rollout.max_tokens."
        )
