"""Preparing an RL run: its prompts, its reward, and what can be checked before a model loads."""

from contextlib import ExitStack
from pathlib import Path

from rich.console import Console

from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.rl import rewards
from tinsmith.rl.algorithm import Plan
from tinsmith.rl.checkpoints import State
from tinsmith.rl.config.reinforcement import Config
from tinsmith.rl.problems import Problem
from tinsmith.rl.prompt_sets import read_prompt_sets
from tinsmith.rl.prompts import Chat, Prompt
from tinsmith.rl.revisions import Revisions
from tinsmith.rl.servers import Connection, open_server, pin
from tinsmith.rl.trainer import Task, Trainer


class RlJob:
    """An RL run whose config and data have been checked."""

    def __init__(self, config: Config, revisions: Revisions, console: Console) -> None:
        self._config = config
        reward = config.reward
        if reward.file:
            self._score = rewards.function_scorer(Path(reward.file), reward.function)
        else:
            self._score = rewards.rule_scorer(reward.rule)
        commit = revisions.resolve(config.model, config.revision)
        self._chat = Chat(config.model, config.data.chat_template, revision=commit)
        if reward.model:
            self._reward_commit = revisions.resolve(reward.model, reward.revision)
            self._reward_chat = _reward_chat(reward.model, reward.chat_template, self._reward_commit)

        self._prompts = read_prompt_sets(config, self._chat, answers=not reward.model, check=self._check_answer)
        _check_context(config, self._chat, self._prompts.longest)
        identity = {
            "critic.lora_rank": config.critic.lora_rank,
            "rollout.prompts_per_step": config.rollout.prompts_per_step,
            "rollout.samples_per_prompt": config.rollout.samples_per_prompt,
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

    def start(self, server: Connection, state: State, steps: int) -> Trainer:
        config = self._config.model_copy(update={"steps": steps})
        task = Task(self._chat, self._prompts.train, self._prompts.validation, self._score)
        return Trainer(config, task, server.service, state)

    def _check_answer(self, problem: Problem) -> None:
        """Where a rule gives the reward, an answer that is not a number is refused."""
        reward = self._config.reward
        if not (reward.model or reward.file):
            rewards.expected_number(problem)


def _reward_chat(model: str, template: str | None, revision: str | None) -> Chat:
    chat = Chat(model, template, "reward.chat_template", revision)
    if not read_description(chat.folder).classifier:
        raise UserError(f"reward.model must be a sequence-classification model, and {model} is a language model.")
    return chat


def _check_context(config: Config, chat: Chat, longest: Prompt) -> None:
    context = read_description(chat.folder).context_length
    if len(longest.tokens) + config.rollout.max_tokens >= context:
        raise UserError(
            f"The {len(longest.tokens)} tokens of {longest.problem.where} and a reply of {config.rollout.max_tokens} "
            f"must stay below the model's context of {context}; lower data.max_prompt_tokens or rollout.max_tokens."
        )
