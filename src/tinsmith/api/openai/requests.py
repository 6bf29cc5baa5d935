"""OpenAI's requests, and the sampling jobs that they ask for. An option that would be ignored is refused."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import ConfigDict, Field

from tinsmith.errors import UserError
from tinsmith.protocol.sampling import PromptScoring, SampleJob
from tinsmith.protocol.wire import limits
from tinsmith.protocol.wire.bodies import parse
from tinsmith.protocol.wire.fields import Options, Request, Text, Tokens
from tinsmith.protocol.wire.samples import Samples, SamplingParams, StopString, StopStrings, plain_job
from tinsmith.weights.architecture import Architecture
from tinsmith.weights.tokenizer import Tokenizer

TopLogprobs = Annotated[int, Field(ge=0, le=20)]
CHARACTERS_PER_TOKEN = 128
"""Generous, and a bound on the text that is worth tokenising."""


class StreamOptions(Request):
    include_usage: bool | None = None


class Generation(Options):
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

    def _job(self, prompt: list[int], max_tokens: int | None, top: int, arch: Architecture, context: int) -> SampleJob:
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
    model_config = ConfigDict(extra="allow")  # Such as `name` and `tool_calls`, which are the template's business.

    role: str
    content: list[TextPart] | str | None = None

    def for_template(self) -> dict[str, Any]:
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": text or ""}


class PlainText(Request):
    type: Literal["text"]


class ChatRequest(Generation):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    response_format: PlainText | None = None
    tool_choice: Literal["none"] | None = None

    def jobs(self, tokenizer: Tokenizer, arch: Architecture, context: int) -> list[SampleJob]:
        if self.top_logprobs and not self.logprobs:
            raise UserError("top_logprobs needs logprobs=true.")
        text = tokenizer.render([message.for_template() for message in self.messages], self.chat_template_kwargs or {})
        prompt = _encode(tokenizer, text, context, special=False)
        job = self._job(prompt, self.max_completion_tokens or self.max_tokens, self.top_logprobs or 0, arch, context)
        ends = {*job.stop_tokens, tokenizer.end_of_turn}
        return [replace(job, stop_tokens=tuple(token for token in ends if token is not None))]


class CompletionRequest(Generation):
    prompt: str | Tokens | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Tokens], Field(fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=0)] | None = 16
    logprobs: TopLogprobs | None = None
    echo: bool | None = None
    best_of: Literal[1] | None = None

    def jobs(self, tokenizer: Tokenizer, arch: Architecture, context: int) -> list[SampleJob]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if several else [self.prompt]
        if len(prompts) * (self.n or 1) > limits.SAMPLES:
            raise UserError(f"Prompts times n must stay within {limits.SAMPLES}.")
        if self.echo and self.stream:
            raise UserError("echo cannot be combined with stream.")
        # The sampler always draws a token. With echo and max_tokens=0, as evaluation harnesses ask, it is dropped.
        max_tokens = 1 if self.echo and self.max_tokens == 0 else self.max_tokens
        encoded = [_encode(tokenizer, one, context, special=True) if isinstance(one, str) else one for one in prompts]
        jobs = [self._job(prompt, max_tokens, self.logprobs or 0, arch, context) for prompt in encoded]
        scoring = PromptScoring(top_k=self.logprobs) if self.echo and self.logprobs is not None else None
        return [replace(job, scoring=scoring) if len(job.prompt) > 1 else job for job in jobs]
