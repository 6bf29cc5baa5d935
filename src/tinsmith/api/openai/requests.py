"""OpenAI's requests, and the sampling jobs that they ask for. An option that would be ignored is refused."""

import functools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from tinsmith.api.openai.generation import Generation
from tinsmith.api.openai.grammars import reply_grammar
from tinsmith.api.openai.images import read_images
from tinsmith.api.openai.messages import Message
from tinsmith.api.openai.prompts import joined_variables, thinking_variables
from tinsmith.api.openai.tools import CallRules, ToolChoice, read_call_rules
from tinsmith.api.openai.turns import Turn
from tinsmith.errors import UserError
from tinsmith.families.description import ModelDescription
from tinsmith.protocol.sampling import PromptScoring, SampleJob
from tinsmith.protocol.wire import limits
from tinsmith.protocol.wire.fields import Tokens
from tinsmith.protocol.wire.samples import (
    check_result_size,
    result_cells,
)
from tinsmith.weights.harmony import END_OF_CALL, HarmonyParser, is_harmony
from tinsmith.weights.replies import END_THINK, THINK, ReplyFormat, ReplyParser, Thinking, schemas_of
from tinsmith.weights.tokenizer import Tokenizer

TopLogprobs = Annotated[int, Field(ge=0, le=20)]
CHARACTERS_PER_TOKEN = 128
"""Generous, and a bound on the text that is worth tokenising."""
ENDING_TOKENS = 32
"""How many of a prompt's last tokens show whether it has opened or closed the thinking."""
SHAPES_THE_TURN = {"tools", "tool_choice", "parallel_tool_calls", "separate_reasoning", "continue_final_message"}
_reply_format = functools.lru_cache(16)(ReplyFormat.of)


def _encode(tokenizer: Tokenizer, text: str, context: int, special: bool) -> list[int]:
    if len(text) > context * CHARACTERS_PER_TOKEN:
        raise UserError(f"The prompt's {len(text):,} characters exceed the context length of {context} tokens.")
    return tokenizer.encode(text, special=special)


def _end_of_turn_tokens(tokenizer: Tokenizer, arch: ModelDescription) -> tuple[int, ...]:
    """Early copies of gpt-oss do not list the token that ends a call."""
    tokens = [*arch.end_tokens, tokenizer.end_of_turn]
    if is_harmony(tokenizer.template_source):
        tokens.append(tokenizer.token_id(END_OF_CALL))
    return tuple(dict.fromkeys(token for token in tokens if token is not None))


class ChatRequest(Generation):
    """The body of `chat/completions`."""

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True, max_length=limits.TOOLS)] | None = None
    """As they were sent, since the order of their keys shows in the prompt."""
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", False, True] | None = None
    separate_reasoning: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def jobs(self, tokenizer: Tokenizer, arch: ModelDescription, context: int) -> list[SampleJob]:
        if self.top_logprobs and not self.logprobs:
            raise UserError("top_logprobs needs logprobs=true.")
        reply_format = _reply_format(tokenizer)
        rules = read_call_rules(self.tools or [], self.tool_choice or "auto", self._several_calls(reply_format))
        images = read_images([part for message in self.messages for part in message.images], arch)
        text = self._prompt(tokenizer, reply_format, rules)
        prompt = _encode(tokenizer, text, context, special=bool(self.add_special_tokens))
        given_limits = [limit for limit in (self.max_completion_tokens, self.max_tokens) if limit is not None]
        max_tokens = min(given_limits, default=None)
        job = self._job(prompt, max_tokens, self.top_logprobs or 0, arch, context, images)

        end_tokens = _end_of_turn_tokens(tokenizer, arch)
        thinking = self._thinking(tokenizer, job)
        answer = self._answer_schema()
        grammar = reply_grammar(
            tokenizer, arch.vocab_size, end_tokens, answer, thinking, rules, reply_format.calls, reply_format.harmony
        )
        if grammar and self.continue_final_message:
            raise UserError(f"{grammar.option} cannot be enforced with continue_final_message, in mid-reply.")
        return [replace(job, stop_tokens=self._stop_tokens(end_tokens, arch), steering=self._steering(arch, grammar))]

    def most_entries(self, job: SampleJob, sampled: int) -> int:
        """How many tokens and top logprobs a job's choices list, if they come to `sampled` tokens in all."""
        return sampled * (1 + job.top_k_logprobs) if self.logprobs else 0

    def for_reply(self) -> Self:
        kept = {name: getattr(self, name) for name in SHAPES_THE_TURN}
        if self.continue_final_message:
            kept["messages"] = [Message(role=self.messages[-1].role, content=self.messages[-1].text)]
        return super().for_reply().model_copy(update=kept)

    def turn_maker(self, tokenizer: Tokenizer, job: SampleJob) -> Callable[[], Turn]:
        """What makes the `Turn` of each choice."""
        reply_format = _reply_format(tokenizer)
        thinking = Thinking.OVER if self.separate_reasoning is False else self._thinking(tokenizer, job)
        reads_calls = bool(self.tools) and self.tool_choice != "none"
        if reply_format.harmony and self.separate_reasoning is not False:
            return lambda: Turn(HarmonyParser(reads_calls), several_calls=False, streamed=bool(self.stream))
        form = reply_format.calls if reads_calls else None
        make_parser = partial(ReplyParser, thinking, form, schemas_of(self.tools or []))
        return lambda: Turn(make_parser(), self._several_calls(reply_format), bool(self.stream))

    def _several_calls(self, reply_format: ReplyFormat) -> bool:
        return reply_format.parallel_calls and self.parallel_tool_calls is not False

    def _prompt(self, tokenizer: Tokenizer, reply_format: ReplyFormat, rules: CallRules | None) -> str:
        variables = thinking_variables(self.reasoning_effort, tokenizer, reply_format)
        if rules:
            if reply_format.harmony and self.separate_reasoning is False:
                raise UserError("With this model, tools cannot be combined with separate_reasoning=false.")
            if reply_format.calls is None and not reply_format.harmony:
                raise UserError("This model's chat template has no tools in a form that Tinsmith can read.")
            variables["tools"] = self.tools
        if self.add_generation_prompt is not None:
            variables["add_generation_prompt"] = self.add_generation_prompt
        variables = joined_variables(self.chat_template_kwargs or {}, variables)
        messages = [message.for_template() for message in self.messages]
        if not self.continue_final_message:
            return tokenizer.render(messages, variables)
        if variables.get("add_generation_prompt"):
            raise UserError("continue_final_message cannot be combined with add_generation_prompt.")
        if self.messages[-1].images:
            raise UserError("continue_final_message cannot go on from a message that holds an image.")
        return tokenizer.render_unfinished(messages, variables)

    def _thinking(self, tokenizer: Tokenizer, job: SampleJob) -> Thinking:
        """Where the thinking stands when the reply begins."""
        reply_format = _reply_format(tokenizer)
        begun = self.messages[-1].text if self.continue_final_message else ""
        if reply_format.thinks and begun.strip():
            return Thinking.OPEN if THINK in begun.rpartition(END_THINK)[2] else Thinking.OVER
        return reply_format.thinking_after(tokenizer.decode(job.prompt[-ENDING_TOKENS:].tolist()))


class CompletionRequest(Generation):
    """The body of `completions`, with one prompt or several, as text or as token ids."""

    prompt: str | Tokens | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Tokens], Field(fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=0)] | None = 16
    logprobs: TopLogprobs | None = None
    echo: bool | None = None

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
                prompt = _encode(tokenizer, prompt, context, special=self.add_special_tokens is not False)
            encoded.append(prompt)

        grammar = reply_grammar(tokenizer, arch.vocab_size, _end_of_turn_tokens(tokenizer, arch), self._answer_schema())
        stop_tokens = self._stop_tokens(grammar.end_tokens if grammar else tuple(arch.end_tokens), arch)
        steering = self._steering(arch, grammar)
        jobs = []
        for tokens in encoded:
            job = self._job(tokens, max_tokens, self.logprobs or 0, arch, context)
            if self.echo and self.logprobs is not None and len(tokens) > 1:
                job = replace(job, scoring=PromptScoring(top_k=self.logprobs))
            jobs.append(replace(job, stop_tokens=stop_tokens, steering=steering))
        return jobs

    def most_entries(self, job: SampleJob, sampled: int) -> int:
        """How many tokens and top logprobs a job's choices list or echo, if they come to `sampled` tokens in all."""
        prompts = job.num_samples * len(job.prompt)
        echoed = prompts if self.echo else 0
        listed_ids = prompts if self.return_token_ids else 0
        if self.logprobs is None:
            return echoed + listed_ids
        return (echoed + sampled) * (1 + self.logprobs) + listed_ids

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
