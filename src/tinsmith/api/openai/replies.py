"""The JSON of one reply, as a whole or as a stream of chunks."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import replace

from tinsmith.api.openai.choices import Choice, ChoiceDelta, Detokenizer, Token, echo
from tinsmith.api.openai.requests import ChatRequest, CompletionRequest
from tinsmith.protocol.sampling import SampleJob, SampleProgress, SampleResult
from tinsmith.weights.tokenizer import Tokenizer

Json = dict[str, object]
CONTEXT_TOKENS = 4
"""Of the prompt, enough to spell the first token of a completion."""


class Reply:
    """Choices are numbered by prompt, then by sample."""

    def __init__(
        self, request: ChatRequest | CompletionRequest, jobs: Sequence[SampleJob], tokenizer: Tokenizer
    ) -> None:
        self._request, self._jobs, self._tokenizer = request, jobs, tokenizer
        self._chat = isinstance(request, ChatRequest)
        self._logprobs = bool(request.logprobs) if self._chat else request.logprobs is not None
        kind = ("chat.completion.chunk" if request.stream else "chat.completion") if self._chat else "text_completion"
        name = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head: Json = {"id": name, "object": kind, "created": int(time.time()), "model": request.model}
        self._streamed: dict[int, Choice] = {}

    def whole(self, results: Sequence[SampleResult]) -> Json:
        pieces = [piece for number, result in enumerate(results) for piece in self._pieces(number, result)]
        return self._head | {"choices": [self._choice(piece, True) for piece in pieces], "usage": self._usage(results)}

    def chunk(self, number: int, progress: SampleProgress) -> Json:
        index = number * self._jobs[number].num_samples + progress.index
        if first := index not in self._streamed:
            self._streamed[index] = self._start(number, progress.index)
        return self._head | {"choices": [self._choice(self._streamed[index].extend(progress.piece), first)]}

    def last_chunk(self, results: Sequence[SampleResult]) -> Json:
        return self._head | {"choices": [], "usage": self._usage(results)}

    def _start(self, number: int, sample: int, offset: int = 0) -> Choice:
        job = self._jobs[number]
        detokenizer = Detokenizer(self._tokenizer, [] if self._chat else job.prompt[-CONTEXT_TOKENS:].tolist())
        return Choice(number * job.num_samples + sample, job, detokenizer, offset)

    def _pieces(self, number: int, result: SampleResult) -> list[ChoiceDelta]:
        echoed = isinstance(self._request, CompletionRequest) and self._request.echo
        text, tokens = echo(self._tokenizer, self._jobs[number], result.prompt) if echoed else ("", [])
        pieces = [self._start(number, i, len(text)).extend(one) for i, one in enumerate(result.completions)]
        if self._only_echoes:
            return [ChoiceDelta(piece.index, text, tokens, "length") for piece in pieces]
        return [replace(piece, text=text + piece.text, tokens=tokens + piece.tokens) for piece in pieces]

    @property
    def _only_echoes(self) -> bool:
        return not self._chat and self._request.max_tokens == 0

    def _choice(self, piece: ChoiceDelta, first: bool) -> Json:
        choice: Json = {"index": piece.index, "finish_reason": piece.finish_reason, "logprobs": None}
        if self._logprobs:
            choice["logprobs"] = _chat_logprobs(piece.tokens) if self._chat else _text_logprobs(piece.tokens)
        if not self._chat:
            return choice | {"text": piece.text}
        message = {"role": "assistant", "content": piece.text} if first else {"content": piece.text}
        return choice | {"delta" if self._request.stream else "message": message}

    def _usage(self, results: Sequence[SampleResult]) -> Json:
        prompt = sum(len(job.prompt) for job in self._jobs)
        sampled = 0 if self._only_echoes else sum(len(one.tokens) for result in results for one in result.completions)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": sampled,
            "total_tokens": prompt + sampled,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in results)},
        }


def _chat_logprobs(tokens: Sequence[Token]) -> Json:
    def entry(text: str, logprob: float | None) -> Json:
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    return {
        "content": [
            entry(token.text, token.logprob) | {"top_logprobs": [entry(*pair) for pair in token.top or ()]}
            for token in tokens
        ]
    }


def _text_logprobs(tokens: Sequence[Token]) -> Json:
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        # Reversed, so that the likelier of two tokens with one spelling wins.
        "top_logprobs": [None if token.top is None else dict(reversed(token.top)) for token in tokens],
        "text_offset": [token.offset for token in tokens],
    }
