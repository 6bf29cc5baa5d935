"""OpenAI's requests, and the sampling jobs that they ask for. An option that would be ignored is refused."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import ConfigDict, Field

from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.sampling import PromptScoring, SampleJob
from tinsmith.protocol.wire import limits
from tinsmith.protocol.wire.bodies import parse
from tinsmith.protocol.wire.fields import Options, Request, Text, Tokens
from tinsmith.protocol.wire.samples import (
    Samples,
    SamplingParams,
    StopString,
    StopStrings,
    check_result_size,
    plain_job,
    result_cells,
)
from tinsmith.weights.tokenizer import Tokenizer

TopLogprobs = Annotated[int, Field(ge=0, le=20)]
CHARACTERS_PER_TOKEN = 128
"""Generous, and a bound on the text that is worth tokenising."""


class StreamOptions(Request):
    include_usage: bool | None = None


class Generation(Options):
    """The options that chat and completion requests share."""

    model: Text
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    n: Samples | None = None
    stop: StopString | StopStrings | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # These change no reply.
    user: Any = None
    metadata: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    def _job(
        self, prompt: list[int], max_tokens: int | None, top: int, arch: ModelDescription, context: int
    ) -> SampleJob:
        """Unlike Tinker's, OpenAI's stop strings come on top of the end tokens."""
        given = self.model_dump(include={"temperature", "top_p", "top_k", "seed", "stop"}, exclude_none=True)
        params = parse(SamplingParams, given | {"max_tokens": max_tokens})
        job = plain_job(np.array(prompt, np.int32), params, self.n or 1, top, arch, context)
        return replace(job, stop_tokens=arch.end_tokens, stream=bool(self.stream))


def _encode(tokenizer: Tokenizer, text: str, context: int, special: bool) -> list[int]:
    if len(text) > context * CHARACTERS_PER_TOKEN:
        raise UserError(f"The prompt's {len(text):,} characters exceed the context length of {context} tokens.")
    return tokenizer.encode(text, special=special)


class TextPart(Request):
    type: Literal["text"]
    text: str


class Message(Request):
    """One message of a chat."""

    model_config = ConfigDict(extra="allow")  # Such as `name` and `tool_calls`, which are the template's business.

    role: str
    content: Annotated[list[TextPart], Field(fail_fast=True)] | str | None = None

    def for_template(self) -> dict[str, Any]:
        """The message as chat templates expect it: with one text, and with `developer` called `system`."""
        message = self.model_dump(exclude_none=True)
        if isinstance(self.content, list):
            message["content"] = "".join(part.text for part in self.content)
        else:
            message["content"] = self.content or ""
        if self.role == "developer":
            message["role"] = "system"
        if isinstance(message.get("tool_calls"), list):
            for call in message["tool_calls"]:
                if isinstance(call, dict):
                    _decode_arguments(call.get("function", call))
        _decode_arguments(message.get("function_call"))
        return message


class _Arguments(dict[str, Any]):
    """A tool call's arguments. For the templates that print them or join them to a text, they are the client's text."""

    def __init__(self, decoded: dict[str, Any], text: str) -> None:
        super().__init__(decoded)
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __add__(self, following: str) -> str:
        return self._text + following

    def __radd__(self, preceding: str) -> str:
        return preceding + self._text


def _decode_arguments(function: object) -> None:
    """Clients send a call's arguments as JSON text, and most templates expect an object, which they encode."""
    if not isinstance(function, dict) or not isinstance(function.get("arguments"), str):
        return
    text = function["arguments"]
    try:
        arguments = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise UserError(f"The arguments of an earlier tool call must be a JSON object, not {text[:80]!r}.")
    function["arguments"] = _Arguments(arguments, text)


class PlainText(Request):
    type: Literal["text"]


class ChatRequest(Generation):
    """The body of `chat/completions`."""

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    response_format: PlainText | None = None
    tool_choice: Literal["none"] | None = None

    def jobs(self, tokenizer: Tokenizer, arch: ModelDescription, context: int) -> list[SampleJob]:
        if self.top_logprobs and not self.logprobs:
            raise UserError("top_logprobs needs logprobs=true.")
        messages = [message.for_template() for message in self.messages]
        text = tokenizer.render(messages, self.chat_template_kwargs or {})
        prompt = _encode(tokenizer, text, context, special=False)
        job = self._job(prompt, self.max_completion_tokens or self.max_tokens, self.top_logprobs or 0, arch, context)
        end_tokens = set(job.stop_tokens)
        if tokenizer.end_of_turn is not None:
            end_tokens.add(tokenizer.end_of_turn)
        return [replace(job, stop_tokens=tuple(end_tokens))]

    def most_entries(self, job: SampleJob, sampled: int) -> int:
        """How many tokens and top logprobs a job's choices list, if they come to `sampled` tokens in all."""
        return sampled * (1 + job.top_k_logprobs) if self.logprobs else 0


class CompletionRequest(Generation):
    """The body of `completions`, with one prompt or several, as text or as token ids."""

    prompt: str | Tokens | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Tokens], Field(fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=0)] | None = 16
    logprobs: TopLogprobs | None = None
    echo: bool | None = None
    best_of: Literal[1] | None = None

    def jobs(self, tokenizer: Tokenizer, arch: ModelDescription, context: int) -> list[SampleJob]:
        prompts = self._prompts()
        if len(prompts) * (self.n or 1) > limits.SAMPLES:
            raise UserError(f"Prompts times n must stay within {limits.SAMPLES}.")
        if self.echo and self.stream:
            raise UserError("echo cannot be combined with stream.")
        max_tokens = self.max_tokens
        if self.echo and max_tokens == 0:  # Evaluation harnesses score a text so.
            max_tokens = 1  # The sampler always draws a token, and the reply drops it.
        encoded = []
        for prompt in prompts:
            if isinstance(prompt, str):
                prompt = _encode(tokenizer, prompt, context, special=True)
            encoded.append(prompt)
        jobs = []
        for tokens in encoded:
            job = self._job(tokens, max_tokens, self.logprobs or 0, arch, context)
            if self.echo and self.logprobs is not None and len(tokens) > 1:
                job = replace(job, scoring=PromptScoring(top_k=self.logprobs))
            jobs.append(job)
        return jobs

    def most_entries(self, job: SampleJob, sampled: int) -> int:
        """How many tokens and top logprobs a job's choices list or echo, if they come to `sampled` tokens in all."""
        echoed = job.num_samples * len(job.prompt) if self.echo else 0
        if self.logprobs is None:
            return echoed
        return (echoed + sampled) * (1 + self.logprobs)

    def _prompts(self) -> list[Any]:
        """Each is a text, or a list of token ids."""
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt


def check_reply_size(request: ChatRequest | CompletionRequest, jobs: list[SampleJob]) -> None:
    check_result_size(sum(result_cells(job) for job in jobs))
    entries = sum(request.most_entries(job, job.num_samples * job.max_tokens) for job in jobs)
    if entries > limits.OPENAI_ENTRIES and not request.stream:
        raise UserError(
            f"The reply could list {entries:,} tokens and top logprobs, and may list {limits.OPENAI_ENTRIES:,}; "
            "lower n, max_tokens or the number of logprobs."
        )
