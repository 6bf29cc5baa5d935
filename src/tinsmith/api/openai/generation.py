"""The options that chat and completion requests share, and what they ask of the sampler."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field

from tinsmith.api.openai.images import place_images
from tinsmith.api.openai.options import KnownOptions
from tinsmith.api.openai.tools import ResponseFormat, Schema
from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.sampling import Grammar, SampleJob, Steering
from tinsmith.protocol.wire import limits
from tinsmith.protocol.wire.fields import Text
from tinsmith.protocol.wire.images import SentImage
from tinsmith.protocol.wire.samples import (
    Samples,
    SamplingParams,
    StopString,
    StopStrings,
    plain_job,
)
from tinsmith.protocol.wire.tensors import check_tokens, naming

Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Bias = Annotated[float, Field(ge=-100, le=100)]
SHAPES_THE_REPLY = {"model", "stream", "stream_options", "logprobs", "echo", "max_tokens", "return_token_ids"}


class StreamOptions(KnownOptions):
    harmless: ClassVar = {"include_obfuscation": [False], "continuous_usage_stats": [False]}

    include_usage: bool | None = None


class Generation(KnownOptions):
    """The options that chat and completion requests share."""

    harmless: ClassVar = {
        "bad_words": [[]],
        "echo": [False],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "include_stop_str_in_output": [False],
        "length_penalty": [1],
        "min_tokens": [0],
        "modalities": [["text"], []],
        "priority": [0],
        "prompt_cache_retention": ["in_memory"],
        "service_tier": ["auto", "default", "flex"],
        "skip_special_tokens": [False],
        "spaces_between_special_tokens": [False],
        "store": [False],
        "suffix": [""],
        "tools": [[]],
        "typical_p": [1],
        "use_beam_search": [False],
        "verbosity": ["medium"],
    }

    model: Text
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[TokenId, Bias], Field(max_length=limits.BIASES)] | None = None
    response_format: ResponseFormat | None = None
    seed: int | None = None
    n: Samples | None = None
    best_of: int | None = None
    stop: StopString | StopStrings | None = None
    stop_token_ids: Annotated[list[TokenId], Field(max_length=limits.STOPS)] | None = None
    ignore_eos: bool | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # These change no reply.
    user: Any = None
    metadata: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prediction: Any = None

    def for_reply(self) -> Self:
        """A copy with only what shapes the reply. The prompt may be large, and the jobs have it."""
        names = SHAPES_THE_REPLY & type(self).model_fields.keys()
        return self.model_construct(**{name: getattr(self, name) for name in names})

    def _job(
        self,
        prompt: list[int],
        max_tokens: int | None,
        top: int,
        arch: ModelDescription,
        context: int,
        sent_images: Sequence[SentImage] = (),
    ) -> SampleJob:
        """A job that has neither its stop tokens nor its steering yet."""
        if max_tokens == 0:
            raise UserError("max_tokens must be at least 1, except in a completion with echo.")
        if self.best_of not in (None, 1, self.n):
            raise UserError("best_of must not differ from n: Tinsmith returns every sample that it draws.")
        given = self.model_dump(include={"temperature", "top_p", "top_k", "seed", "stop"}, exclude_none=True)
        params = SamplingParams(max_tokens=max_tokens, **given)
        tokens, images = place_images(np.array(prompt, np.int32), sent_images, arch)
        job = plain_job(tokens, params, self.n or 1, top, arch, context, images)
        return replace(job, stream=bool(self.stream))

    def _stop_tokens(self, end_tokens: tuple[int, ...], arch: ModelDescription) -> tuple[int, ...]:
        """Unlike Tinker's, OpenAI's stops come on top of the end tokens."""
        given = self.stop_token_ids or []
        with naming("stop_token_ids"):
            check_tokens(np.array(given, np.int32), arch.vocab_size)
        if self.ignore_eos:
            end_tokens = ()
        return tuple(dict.fromkeys([*end_tokens, *given]))

    def _steering(self, arch: ModelDescription, grammar: Grammar | None) -> Steering | None:
        """`None` if every option has its neutral value, so that such a job is sampled as any other."""
        if grammar and self.ignore_eos:
            raise UserError(f"ignore_eos cannot be combined with {grammar.option}.")
        biases = self.logit_bias or {}
        with naming("logit_bias"):
            check_tokens(np.array(list(biases), np.int32), arch.vocab_size)
        steering = Steering(
            logit_bias=tuple((token, bias) for token, bias in biases.items() if bias),
            repetition_penalty=self.repetition_penalty or 1.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            presence_penalty=self.presence_penalty or 0.0,
            grammar=grammar,
            min_p=self.min_p or 0.0,
        )
        return steering if steering.options else None

    def _answer_schema(self) -> Schema | None:
        return self.response_format.answer_schema() if self.response_format else None
