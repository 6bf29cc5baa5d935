"""One job as requests to a server. What has come of it survives the loss of that server."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tinsmith.errors import UserError
from tinsmith.protocol.randomness import mix
from tinsmith.protocol.sampling import (
    Completion,
    PromptScores,
    PromptScoring,
    SampleJob,
    SampleProgress,
    SampleResult,
    TokenScores,
)
from tinsmith.samplers.builtin.jobs import StopReason, join_token_scores
from tinsmith.samplers.builtin.stops import StopStrings, Vocabulary
from tinsmith.samplers.vllm.dialect import Client

STOP_STRING_INTERVAL = 8
"""vLLM reports this many tokens at a time while stop strings are watched for, and so may run as far past one."""
SAMPLES, ALTERNATIVES = range(2)


class RemoteJob:
    """Each sample is a request of its own, so that it can be ended and retried alone.

    Stop strings are matched here, by the built-in sampler's code. vLLM takes only four, and decodes differently.
    """

    def __init__(self, request: SampleJob, vocabulary: Vocabulary, report: Callable[[SampleProgress], None]) -> None:
        self._request, self._vocabulary, self._report = request, vocabulary, report
        self._pieces: list[list[Completion]] = [[] for _ in range(request.num_samples)]
        self._scores: PromptScores | None = None
        self._cached: list[int] = []

    async def run(self, client: Client, model: str) -> SampleResult:
        if self._request.scoring and self._scores is None:
            self._scores = await self._score(client, model, self._request.scoring)
        unfinished = [index for index, pieces in enumerate(self._pieces) if not pieces or not pieces[-1].stop_reason]
        await _together(self._sample(client, model, index) for index in unfinished)
        return SampleResult([_join(pieces) for pieces in self._pieces], self._scores, min(self._cached, default=0))

    def _seed(self, *counters: int) -> int:
        """vLLM would give sample 1 of seed 0 the draws of sample 0 of seed 1."""
        key = np.array([self._request.seed], np.uint64)
        for counter in counters:
            key = mix(key, counter)
        return int(key[0]) >> 1

    async def _sample(self, client: Client, model: str, index: int) -> None:
        """A retry starts again, so that its seed gives the same reply, unless some tokens have been streamed."""
        request, pieces = self._request, self._pieces[index]
        if not request.stream:
            pieces.clear()
        earlier = [token for piece in pieces for token in piece.tokens.tolist()]
        ending = StopChecker(request, self._vocabulary)
        for token in earlier:
            ending.after(token)
        prompt, seed = np.append(request.prompt, np.array(earlier, np.int32)), self._seed(SAMPLES, index, len(earlier))
        rest = replace(request, prompt=prompt, max_tokens=ending.left, seed=seed, num_samples=1)
        interval = 1 if request.stream else STOP_STRING_INTERVAL if request.stop_strings else rest.max_tokens
        async with contextlib.aclosing(client.generate(model, rest, interval)) as replies:
            async for reply in replies:
                if reply.cached_tokens is not None:
                    self._cached.append(min(reply.cached_tokens, len(request.prompt)))
                if reply.completion and len(reply.completion.tokens):
                    pieces.append(piece := ending.cut(reply.completion))
                    if request.stream:
                        self._report(SampleProgress(index, piece))
                    if piece.stop_reason == "stop" and piece.tokens[-1] not in request.stop_tokens:
                        return  # Hanging up ends the request in vLLM.
        if not pieces or not pieces[-1].stop_reason:
            raise UserError(
                f"vLLM ended a reply after {request.max_tokens - ending.left} of {request.max_tokens} tokens, at no "
                "stop that was asked for; start it with --generation-config vllm."
            )

    async def _score(self, client: Client, model: str, wanted: PromptScoring) -> PromptScores:
        prompt = self._request.prompt
        rows = len(prompt) - wanted.first
        targets = None if wanted.targets is None else np.zeros(wanted.targets.shape, np.float32)
        scores = PromptScores(np.zeros(0, np.float32), _blank(0, wanted.top_k), targets)
        if rows:
            scores = await client.score(model, prompt, wanted)
        if drawn := _blank(rows, wanted.alternatives):
            await _together(self._draw(client, model, wanted.first + row, drawn, row) for row in range(rows))
        return replace(scores, alternatives=drawn)

    async def _draw(self, client: Client, model: str, position: int, drawn: TokenScores, row: int) -> None:
        """Alternatives for a position are samples of one token after the text before it."""
        seed, width = self._seed(ALTERNATIVES, position), drawn.ids.shape[1]
        job = SampleJob(None, self._request.prompt[:position], 1, seed, width, self._request.temperature)
        async with contextlib.aclosing(client.generate(model, job, 1)) as replies:
            async for reply in replies:
                if reply.completion:
                    drawn.ids[row, reply.index] = reply.completion.tokens[0]
                    drawn.logprobs[row, reply.index] = reply.completion.logprobs[0]


class StopChecker:
    """Watches one sample for its end."""

    def __init__(self, request: SampleJob, vocabulary: Vocabulary) -> None:
        self.left = request.max_tokens
        self._tokens = frozenset(request.stop_tokens)
        self._strings = StopStrings(vocabulary, request.stop_strings) if request.stop_strings else None

    def after(self, token: int) -> StopReason | None:
        self.left -= 1
        if token in self._tokens or (self._strings and self._strings.ends_with(token)):
            return "stop"
        return None if self.left else "length"

    def cut(self, piece: Completion) -> Completion:
        for count, token in enumerate(piece.tokens.tolist(), 1):
            if reason := self.after(token):
                top_k = piece.top_k and TokenScores(piece.top_k.ids[:count], piece.top_k.logprobs[:count])
                return Completion(piece.tokens[:count], piece.logprobs[:count], reason, top_k)
        return piece


def _join(pieces: list[Completion]) -> Completion:
    tokens, logprobs = [piece.tokens for piece in pieces], [piece.logprobs for piece in pieces]
    top_k = join_token_scores([piece.top_k for piece in pieces])
    return Completion(np.concatenate(tokens), np.concatenate(logprobs), pieces[-1].stop_reason, top_k)


def _blank(rows: int, width: int) -> TokenScores | None:
    return TokenScores(np.zeros((rows, width), np.int32), np.zeros((rows, width), np.float32)) if width else None


async def _together(requests: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first error ends the others."""
    try:
        async with asyncio.TaskGroup() as group:
            for request in requests:
                group.create_task(request)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
