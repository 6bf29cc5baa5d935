"""Playing a batch of episodes at once. Each goes at its own pace, and the server batches their turns."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tinker

from tinsmith.rl.config.reinforcement import Config
from tinsmith.rl.episodes.partners import Partner, Turn
from tinsmith.rl.episodes.processes import EpisodeError, EpisodeProcess
from tinsmith.rl.episodes.template import tokens_between
from tinsmith.rl.prompts import Chat, Prompt
from tinsmith.rl.rollouts import Episode, Rollouts, scoring_temperature


def play(
    config: Config,
    chat: Chat,
    partner: Partner,
    sampler: tinker.SamplingClient,
    prompts: Sequence[Prompt],
    count: int,
    seeds: np.random.Generator,
    **options: Any,
) -> Rollouts:
    """`count` episodes for each prompt. The options are those of `tinker.SamplingParams`, but for `max_tokens`."""
    players = []
    for prompt in prompts:
        group_seed = _draw(seeds)
        for _ in range(count):
            own_seeds = np.random.default_rng(_draw(seeds))
            players.append(_Player(config, chat, partner, prompt, group_seed, own_seeds))

    async def play_one(player: _Player, slots: asyncio.Semaphore) -> None:
        async with slots:
            await player.play(sampler, options)

    async def play_all() -> None:
        slots = asyncio.Semaphore(partner.settings.concurrency)
        await asyncio.gather(*(play_one(player, slots) for player in players))

    asyncio.run(play_all())
    return Rollouts(
        prompts=[player.prompt for player in players],
        replies=[player.tokens for player in players],
        logprobs=[player.logprobs for player in players],
        finished=[player.finished for player in players],
        temperature=scoring_temperature(options),
        episodes=[player.episode for player in players],
    )


def _draw(seeds: np.random.Generator) -> int:
    return int(seeds.integers(2**31))


class _Player:
    """One episode in progress. Its tokens only ever grow, and always end with the model's own."""

    def __init__(
        self, config: Config, chat: Chat, partner: Partner, prompt: Prompt, group_seed: int, seeds: np.random.Generator
    ) -> None:
        self._config = config
        self._chat = chat
        self._partner = partner
        self._group_seed = group_seed
        self._seeds = seeds
        self._process = EpisodeProcess(partner.host, _draw(seeds), partner.settings.timeout)
        self.prompt = prompt
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.finished = True
        self.episode = Episode()

    async def play(self, sampler: tinker.SamplingClient, options: dict[str, Any]) -> None:
        try:
            try:
                await self._begin()
                self.finished = await self._take_turns(sampler, options)
            except EpisodeError as error:
                self.episode.failure = str(error)
            await self._partner.end(self._process)
        except EpisodeError as error:
            self.episode.failure = self.episode.failure or str(error)
        finally:
            self._process.stop()
        if not self.tokens:  # It failed before the first turn. A reply needs a token, and this one carries no loss.
            self._add_others(self._chat.stop_tokens[:1] or [0])

    async def _begin(self) -> None:
        problem = self.prompt.problem
        messages = await self._partner.begin(self._process, problem, self._group_seed)
        if messages == problem.messages:
            return
        tokens = self._chat.encode(messages)
        if len(tokens) > self._config.data.max_prompt_tokens:
            raise EpisodeError(
                f"With what reset gave, the prompt has {len(tokens)} tokens; see data.max_prompt_tokens."
            )
        self.prompt = Prompt(replace(problem, messages=messages), tokens)

    async def _take_turns(self, sampler: tinker.SamplingClient, options: dict[str, Any]) -> bool:
        """Returns whether the episode ended by itself, and not at a limit."""
        max_tokens = self._config.rollout.max_tokens
        turns_left = self._partner.settings.max_turns
        while True:
            context = self.prompt.tokens + self.tokens
            params = tinker.SamplingParams(seed=_draw(self._seeds), max_tokens=max_tokens - len(self.tokens), **options)
            [sampled] = (await sampler.sample(tinker.ModelInput.from_ints(context), 1, params)).sequences
            self._add_own(sampled.tokens, sampled.logprobs or [])
            turns_left -= 1
            is_last = turns_left == 0 or len(self.tokens) == max_tokens

            answer = await self._partner.answer(self._process, self.episode, Turn(context, sampled.tokens, is_last))
            if answer is None:
                return sampled.stop_reason == "stop"
            if is_last:
                return False
            messages = self.prompt.problem.messages + self.episode.messages
            between = tokens_between(self._chat, messages, answer, sampled.tokens, self._config.rollout.stop)
            if len(self.tokens) + len(between) >= max_tokens:
                return False
            self._add_others(between)
            self.episode.messages += answer

    def _add_own(self, tokens: list[int], logprobs: list[float]) -> None:
        self.tokens += tokens
        self.logprobs += logprobs
        self.episode.own += [True] * len(tokens)

    def _add_others(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.logprobs += [0.0] * len(tokens)
        self.episode.own += [False] * len(tokens)
