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
from tinsmith.samplers.remote.client import InferenceClient

STOP_STRING_INTERVAL = 8
"""A server reports this many tokens at a time while stop strings are watched for, and so may run as far past one."""
# The first counter of a derived seed, which keeps the two kinds of draws apart.
SAMPLES = 0
ALTERNATIVES = 1


class RemoteJob:
    """Runs one `SampleJob` on an inference server. After a failure, `run` may be called again with another.

    Each sample is a request of its own, so that it can be ended and retried alone. Stop strings are matched here, by
    the built-in sampler's code, because servers limit their number and decode differently.
    """

    def __init__(self, request: SampleJob, vocabulary: Vocabulary, report: Callable[[SampleProgress], None]) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._report = report
        self._chunks: list[list[Completion]] = [[] for _ in range(request.num_samples)]
        """What has come of each sample so far."""
        self._prompt_scores: PromptScores | None = None
        self._cached_tokens: list[int] = []

    async def run(self, client: InferenceClient, model: str) -> SampleResult:
        if self._request.scoring and self._prompt_scores is None:
            self._prompt_scores = await self._score_prompt(client, model, self._request.scoring)
        unfinished = [index for index, chunks in enumerate(self._chunks) if not _is_finished(chunks)]
        await _together(self._sample(client, model, index) for index in unfinished)
        completions = [_join(chunks) for chunks in self._chunks]
        return SampleResult(completions, self._prompt_scores, min(self._cached_tokens, default=0))

    def _seed(self, *counters: int) -> int:
        """A server that adds a sample's index to the seed would give sample 1 of seed 0 the draws of seed 1."""
        key = np.array([self._request.seed], np.uint64)
        for counter in counters:
            key = mix(key, counter)
        return int(key[0]) >> 1

    async def _sample(self, client: InferenceClient, model: str, index: int) -> None:
        """A retry starts again, so that its seed gives the same reply, unless some tokens have been streamed."""
        request = self._request
        chunks = self._chunks[index]
        if not request.stream:
            chunks.clear()
        streamed = [token for chunk in chunks for token in chunk.tokens.tolist()]
        stop_checker = StopChecker(request, self._vocabulary)
        for token in streamed:
            stop_checker.after(token)
        rest = replace(
            request,
            prompt=np.append(request.prompt, np.array(streamed, np.int32)),
            max_tokens=stop_checker.left,
            seed=self._seed(SAMPLES, index, len(streamed)),
            num_samples=1,
        )

        async with contextlib.aclosing(client.generate(model, rest, _tokens_per_chunk(rest))) as replies:
            async for reply in replies:
                if reply.cached_tokens is not None:
                    self._cached_tokens.append(min(reply.cached_tokens, len(request.prompt)))
                if reply.completion is None or len(reply.completion.tokens) == 0:
                    continue
                chunk = stop_checker.cut(reply.completion)
                chunks.append(chunk)
                if request.stream:
                    self._report(SampleProgress(index, chunk))
                at_stop_string = chunk.stop_reason == "stop" and chunk.tokens[-1] not in request.stop_tokens
                if at_stop_string:
                    return  # Hanging up ends the request in the server.
        if not _is_finished(chunks):
            raise UserError(
                f"{client.name} ended a reply after {request.max_tokens - stop_checker.left} of {request.max_tokens} "
                f"tokens, at no stop that was asked for; {client.advice.cuts_replies_short}."
            )

    async def _score_prompt(self, client: InferenceClient, model: str, wanted: PromptScoring) -> PromptScores:
        prompt = self._request.prompt
        rows = len(prompt) - wanted.first
        scores = await client.score(model, prompt, wanted) if rows else _empty_scores(wanted)
        alternatives = _zero_scores(rows, wanted.alternatives)
        if alternatives:
            await _together(self._draw(client, model, wanted.first + row, alternatives, row) for row in range(rows))
        return replace(scores, alternatives=alternatives)

    async def _draw(self, client: InferenceClient, model: str, position: int, drawn: TokenScores, row: int) -> None:
        """Fill a row of `drawn`. Alternatives for a position are samples of one token after the text before it."""
        job = SampleJob(
            snapshot=None,
            prompt=self._request.prompt[:position],
            max_tokens=1,
            seed=self._seed(ALTERNATIVES, position),
            num_samples=drawn.ids.shape[1],
            temperature=self._request.temperature,
        )
        async with contextlib.aclosing(client.generate(model, job, 1)) as replies:
            async for reply in replies:
                if reply.completion:
                    drawn.ids[row, reply.index] = reply.completion.tokens[0]
                    drawn.logprobs[row, reply.index] = reply.completion.logprobs[0]


class StopChecker:
    """Follows the tokens of one sample, and finds where it ends: at a stop token, a stop string or `max_tokens`."""

    def __init__(self, request: SampleJob, vocabulary: Vocabulary) -> None:
        self.left = request.max_tokens
        """How many more tokens the sample may have."""
        self._stop_tokens = frozenset(request.stop_tokens)
        self._stop_strings = StopStrings(vocabulary, request.stop_strings) if request.stop_strings else None

    def after(self, token: int) -> StopReason | None:
        """Take the next token, and say why the sample ends with it, if it does."""
        self.left -= 1
        if token in self._stop_tokens:
            return "stop"
        if self._stop_strings and self._stop_strings.ends_with(token):
            return "stop"
        if self.left == 0:
            return "length"
        return None

    def cut(self, piece: Completion) -> Completion:
        """Take the next tokens, and return those up to the sample's end."""
        for count, token in enumerate(piece.tokens.tolist(), 1):
            reason = self.after(token)
            if reason:
                top_k = None
                if piece.top_k:
                    top_k = TokenScores(piece.top_k.ids[:count], piece.top_k.logprobs[:count])
                return Completion(piece.tokens[:count], piece.logprobs[:count], reason, top_k)
        return piece


def _tokens_per_chunk(job: SampleJob) -> int:
    if job.stream:
        return 1
    if job.stop_strings:
        return STOP_STRING_INTERVAL
    return job.max_tokens


def _is_finished(chunks: list[Completion]) -> bool:
    return bool(chunks) and chunks[-1].stop_reason is not None


def _join(chunks: list[Completion]) -> Completion:
    return Completion(
        tokens=np.concatenate([chunk.tokens for chunk in chunks]),
        logprobs=np.concatenate([chunk.logprobs for chunk in chunks]),
        stop_reason=chunks[-1].stop_reason,
        top_k=join_token_scores([chunk.top_k for chunk in chunks]),
    )


def _empty_scores(wanted: PromptScoring) -> PromptScores:
    """The answer for a prompt that has no position to score."""
    targets = None
    if wanted.targets is not None:
        targets = np.zeros(wanted.targets.shape, np.float32)
    return PromptScores(np.zeros(0, np.float32), _zero_scores(0, wanted.top_k), targets)


def _zero_scores(rows: int, width: int) -> TokenScores | None:
    if not width:
        return None
    return TokenScores(np.zeros((rows, width), np.int32), np.zeros((rows, width), np.float32))


async def _together(requests: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Run the requests at once. The first error ends the others."""
    try:
        async with asyncio.TaskGroup() as group:
            for request in requests:
                group.create_task(request)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
