"""The JSON of one reply, as a whole or as a stream of chunks."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import orjson

from tinsmith.api.openai.choices import Choice, ChoiceDelta, Detokenizer, Token, echo
from tinsmith.api.openai.requests import ChatRequest, CompletionRequest
from tinsmith.api.openai.turns import Turn
from tinsmith.protocol.sampling import Completion, SampleJob, SampleProgress, SampleResult
from tinsmith.weights.tokenizer import Tokenizer

Json = dict[str, object]
CONTEXT_TOKENS = 4
"""How many of the prompt's last tokens the detokenizer needs for the first token of a completion."""
MOST_PLAIN_TOKENS = 1024
"""A longer chat's logprobs become JSON token by token. As objects, they would take long to collect as garbage."""


class Reply:
    """Builds the response to one OpenAI request, which has a sampling job for each of its prompts.

    Choices are numbered by prompt, then by sample.
    """

    def __init__(
        self, request: ChatRequest | CompletionRequest, jobs: Sequence[SampleJob], tokenizer: Tokenizer
    ) -> None:
        self._request = request
        self._jobs = jobs
        self._tokenizer = tokenizer
        self._chat = isinstance(request, ChatRequest)
        self._prompt_ids: Json = {}
        """A chat has them at the top of its reply, or of its first chunk. A completion has them in each choice."""
        if isinstance(request, ChatRequest):
            self._make_turn = request.turn_maker(tokenizer, jobs[0])
            if request.return_token_ids:
                self._prompt_ids = {"prompt_token_ids": jobs[0].prompt.tolist()}
            self._with_logprobs = bool(request.logprobs)
            id_prefix = "chatcmpl"
            kind = "chat.completion.chunk" if request.stream else "chat.completion"
        else:
            self._with_logprobs = request.logprobs is not None
            id_prefix = "cmpl"
            kind = "text_completion"
        reply_id = f"{id_prefix}-{uuid.uuid4().hex}"
        self._header: Json = {"id": reply_id, "object": kind, "created": int(time.time()), "model": request.model}
        self._streamed: dict[int, Choice] = {}
        self._turns: dict[int, Turn] = {}

    def whole(self, results: Sequence[SampleResult]) -> Json:
        choices = []
        for number, result in enumerate(results):
            choices += [self._choice_json(delta, first=True) for delta in self._whole_choices(number, result)]
        return self._header | self._prompt_ids | {"choices": choices, "usage": self._usage(results)}

    def whole_in_pieces(self, results: Sequence[SampleResult]) -> Iterator[bytes]:
        """The JSON of `whole`, made one choice at a time, so that only one is ever in memory."""
        opening = orjson.dumps(self._header | self._prompt_ids | {"usage": self._usage(results)}).removesuffix(b"}")
        yield opening + b',"choices":['
        separator = b""
        for number, result in enumerate(results):
            for delta in self._whole_choices(number, result):
                yield separator + orjson.dumps(self._choice_json(delta, first=True))
                separator = b","
        yield b"]}"

    def size(self, results: Sequence[SampleResult]) -> int:
        """How many tokens and top logprobs the whole reply has to spell."""
        size = 0
        for job, result in zip(self._jobs, results, strict=True):
            sampled = sum(len(completion.tokens) for completion in result.completions)
            size += max(sampled, self._request.most_entries(job, sampled))
        return size

    def opening_chunks(self) -> Iterator[Json]:
        """A chat's stream begins with an empty chunk for each choice, in order.

        The sampler may start them in any order, but OpenAI's client numbers them as they first appear.
        """
        if not self._chat:
            return
        nothing = Completion(np.empty(0, np.int32), np.empty(0, np.float32), stop_reason=None)
        for sample in range(self._jobs[0].num_samples):
            yield self.chunk(0, SampleProgress(sample, nothing))

    def chunk(self, number: int, progress: SampleProgress) -> Json:
        """One chunk of a stream, for the progress of the job with this number."""
        index = number * self._jobs[number].num_samples + progress.index
        header = self._header if self._streamed else self._header | self._prompt_ids
        first = index not in self._streamed
        if first:
            self._streamed[index] = self._new_choice(number, progress.index)
        delta = self._streamed[index].extend(progress.piece)
        return header | {"choices": [self._choice_json(delta, first)]}

    def last_chunk(self, results: Sequence[SampleResult]) -> Json:
        return self._header | {"choices": [], "usage": self._usage(results)}

    def _new_choice(self, number: int, sample: int, offset: int = 0) -> Choice:
        job = self._jobs[number]
        context = []
        if not self._chat:  # A completion continues the prompt's text, whereas a chat's message starts anew.
            context = job.prompt[-CONTEXT_TOKENS:].tolist()
        return Choice(number * job.num_samples + sample, job, Detokenizer(self._tokenizer, context), offset)

    def _whole_choices(self, number: int, result: SampleResult) -> Iterator[ChoiceDelta]:
        """Each choice of a job as a single delta, behind the echoed prompt if there is one."""
        echo_text = ""
        echo_tokens: list[Token] = []
        if isinstance(self._request, CompletionRequest) and self._request.echo:
            echo_text, echo_tokens = echo(self._tokenizer, self._jobs[number], result.prompt)
        for sample, completion in enumerate(result.completions):
            delta = self._new_choice(number, sample, len(echo_text)).extend(completion)
            if self._only_echoes:
                yield ChoiceDelta(delta.index, echo_text, echo_tokens, "length")
            else:
                yield replace(delta, text=echo_text + delta.text, tokens=echo_tokens + delta.tokens)

    @property
    def _only_echoes(self) -> bool:
        return not self._chat and self._request.max_tokens == 0

    def _choice_json(self, delta: ChoiceDelta, first: bool) -> Json:
        choice: Json = {"index": delta.index, "finish_reason": delta.finish_reason, "logprobs": None}
        if self._request.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if not self._chat:
            if self._with_logprobs:
                choice["logprobs"] = _text_logprobs(delta.tokens)
            if self._request.return_token_ids and first:
                job = self._jobs[delta.index // self._jobs[0].num_samples]
                choice["prompt_token_ids"] = job.prompt.tolist()
            return choice | {"text": delta.text}
        if self._with_logprobs:
            choice["logprobs"] = _chat_logprobs(delta.tokens)
        if first:
            self._turns[delta.index] = self._make_turn()
        message, choice["finish_reason"] = self._turns[delta.index].extend(delta.text, delta.finish_reason)
        if self._request.stream:
            return choice | {"delta": message}
        return choice | {"message": message}

    def _usage(self, results: Sequence[SampleResult]) -> Json:
        prompt = sum(len(job.prompt) for job in self._jobs)
        sampled = 0
        if not self._only_echoes:
            sampled = sum(len(completion.tokens) for result in results for completion in result.completions)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": sampled,
            "total_tokens": prompt + sampled,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in results)},
        }


def _chat_logprobs(tokens: Sequence[Token]) -> Json:
    def entry(text: str, logprob: float | None) -> Json:
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    content: list[object] = []
    for token in tokens:
        top = [entry(text, logprob) for text, logprob in token.top or []]
        whole_entry = entry(token.text, token.logprob) | {"top_logprobs": top}
        if len(tokens) > MOST_PLAIN_TOKENS:
            content.append(orjson.Fragment(orjson.dumps(whole_entry)))
        else:
            content.append(whole_entry)
    return {"content": content}


def _text_logprobs(tokens: Sequence[Token]) -> Json:
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        # Reversed, so that the likelier of two tokens with the same text wins.
        "top_logprobs": [None if token.top is None else dict(reversed(token.top)) for token in tokens],
        "text_offset": [token.offset for token in tokens],
    }
