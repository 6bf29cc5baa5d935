"""Splitting a chat model's reply into its thinking, its answer and its tool calls, whole or as it is sampled."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinsmith.errors import UserError
from tinsmith.weights.harmony import is_harmony
from tinsmith.weights.reply_parts import ReplyParts
from tinsmith.weights.tokenizer import Tokenizer
from tinsmith.weights.tool_calls import FORMS, CallForm, Schemas, ToolCall

THINK = "<think>"
END_THINK = "</think>"
Tools = Sequence[Mapping[str, Any]]
"""As chat templates take them: `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""


class Thinking(enum.Enum):
    """Where a reply stands with its thinking."""

    POSSIBLE = enum.auto()
    """It may yet begin with `<think>`."""
    OPEN = enum.auto()
    OVER = enum.auto()
    """All that follows is the answer."""


class ReplyParser:
    """Splits one reply as its text arrives. However the text is cut into pieces, the parts come to the same.

    Text that may still become a marker is held back, and a call is reported once it is complete. The white space
    around thinking and calls is dropped. A reply with neither is its answer, unchanged.
    """

    def __init__(self, thinking: Thinking, form: CallForm | None = None, schemas: Schemas | None = None) -> None:
        self._thinking = thinking
        self._form = form
        self._schemas = schemas or {}
        self._held = ""
        self._skip_space = thinking is Thinking.OPEN
        self._answer_has_begun = False
        self._in_block = False
        """Whether the held text begins with a block of calls, perhaps after white space."""
        self._searched = 0
        """How much of that block is known not to end it."""

    def feed(self, text: str, *, last: bool = False) -> ReplyParts:
        """Take the reply's next text, decoded with its special tokens but without the one that ends the turn."""
        self._held += text
        parts = ReplyParts()
        while self._advance(parts, last):
            pass
        return parts

    def _advance(self, parts: ReplyParts, last: bool) -> bool:
        """Move what is settled of the held text into `parts`. Returns whether the reply has reached another part."""
        if self._skip_space:
            self._held = self._held.lstrip()
            self._skip_space = not self._held
        if self._thinking is Thinking.POSSIBLE:
            return self._look_for_thinking(last)
        if self._thinking is Thinking.OPEN:
            return self._read_thinking(parts, last)
        if self._in_block:
            return self._read_block(parts, last)
        return self._read_answer(parts, last)

    def _look_for_thinking(self, last: bool) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held = start.removeprefix(THINK)
            self._skip_space = True
            self._thinking = Thinking.OPEN
        elif last or not THINK.startswith(start):
            self._thinking = Thinking.OVER
        return self._thinking is not Thinking.POSSIBLE

    def _read_thinking(self, parts: ReplyParts, last: bool) -> bool:
        thought, ended, rest = self._held.partition(END_THINK)
        if not ended and not last:
            parts.thinking += self._take(_settled_length(self._held, (END_THINK,)))
            return False
        parts.thinking += thought.rstrip()
        self._held = rest
        self._skip_space = True
        self._thinking = Thinking.OVER
        return True

    def _read_answer(self, parts: ReplyParts, last: bool) -> bool:
        form = self._form
        if form is None or (form.whole_answer and self._answer_has_begun):
            parts.answer += self._take(len(self._held))
            return False
        if form.whole_answer:
            start = self._held.lstrip()
            self._in_block = start.startswith(form.openers)
            may_open = not last and any(opener.startswith(start) for opener in form.openers)
            self._answer_has_begun = self._in_block or not may_open
            return self._answer_has_begun
        starts = [self._held.index(opener) for opener in form.openers if opener in self._held]
        if starts:
            parts.answer += self._take(len(self._held[: min(starts)].rstrip()))
            self._in_block = True
            return True
        parts.answer += self._take(len(self._held) if last else _settled_length(self._held, form.openers))
        return False

    def _read_block(self, parts: ReplyParts, last: bool) -> bool:
        assert self._form is not None
        end = self._end_of_block(self._form)
        if end is None and not last:
            return False
        block = self._take(end or len(self._held))
        self._in_block = False
        self._searched = 0
        try:
            parts.tool_calls += self._form.read(block.strip(), self._schemas)
        except (ValueError, RecursionError):
            parts.answer += block
            if not self._form.whole_answer:  # There, it may as well be an answer in JSON.
                parts.malformed_calls += 1
        else:
            self._skip_space = True
        return True

    def _end_of_block(self, form: CallForm) -> int | None:
        if not form.closer:
            return None
        new_text = self._held[max(0, self._searched - len(form.closer) + 1) :]
        self._searched = len(self._held)
        if form.closer not in new_text:
            return None
        block = form.block.match(self._held)
        return block.end() if block else None

    def _take(self, length: int) -> str:
        taken = self._held[:length]
        self._held = self._held[length:]
        return taken


def _settled_length(text: str, markers: tuple[str, ...]) -> int:
    """How much of a text lies before what may become a marker, and before the white space that would go with it."""
    longest = max(len(marker) for marker in markers)
    for start in range(max(0, len(text) - longest), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return len(text[:start].rstrip())
    return len(text.rstrip())


@dataclass(frozen=True)
class ReplyFormat:
    """How a model writes its replies, as its chat template shows."""

    thinks: bool
    """Whether it knows `<think>`."""
    calls: CallForm | None
    """`None` if the template shows the model no tools, or writes calls in a form that is not known here."""
    parallel_calls: bool
    """Whether one turn may hold several calls."""
    harmony: bool = False
    """Whether it writes thinking, answer and calls as messages of their own, which only `HarmonyParser` reads."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "ReplyFormat":
        """The form of calls is found by having the template write some, and seeing which form reads them back."""
        if is_harmony(tokenizer.template_source):
            return cls(thinks=False, calls=None, parallel_calls=False, harmony=True)
        thinks = THINK in tokenizer.template_source or END_THINK in tokenizer.template_source
        calls = next((form for form in FORMS if _template_writes(tokenizer, form, 1)), None)
        return cls(thinks, calls, calls is not None and _template_writes(tokenizer, calls, 2))

    def thinking_after(self, prompt: str) -> Thinking:
        """Some templates open the thinking in the prompt, and some close it there to turn it off."""
        ending = prompt.rstrip()
        if not self.thinks or ending.endswith(END_THINK):
            return Thinking.OVER
        if ending.endswith(THINK):
            return Thinking.OPEN
        return Thinking.POSSIBLE

    def parser(self, prompt: str, tools: Tools = ()) -> ReplyParser:
        """For one reply to a prompt, of which only the end matters. Without tools, nothing is taken for a call."""
        return ReplyParser(self.thinking_after(prompt), self.calls if tools else None, schemas_of(tools))

    def parse(self, reply: str, prompt: str, tools: Tools = ()) -> ReplyParts:
        return self.parser(prompt, tools).feed(reply, last=True)


def schemas_of(tools: Tools) -> Schemas:
    functions = [tool.get("function", tool) for tool in tools]
    return {function["name"]: function.get("parameters") or {} for function in functions}


def _template_writes(tokenizer: Tokenizer, form: CallForm, count: int) -> bool:
    """Whether the template shows the model its tools, and writes a turn with `count` calls in this form."""
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    function = {"name": "probe_tool", "description": "A probe.", "parameters": parameters | {"required": ["key"]}}
    tools = [{"type": "function", "function": function}]
    calls = [ToolCall("probe_tool", {"key": f"value {number}"}) for number in range(count)]
    question = {"role": "user", "content": "probe question"}
    turn = ReplyParts(tool_calls=calls).for_template()
    try:
        prompt = tokenizer.render([question], {"tools": tools})
        chat = tokenizer.render([question, turn], {"tools": tools, "add_generation_prompt": False})
    except UserError:
        return False
    if "probe_tool" not in prompt:
        return False
    written = chat.rpartition("probe question")[2]
    starts = [written.index(opener) for opener in form.openers if opener in written]
    if not starts:
        return False
    if form.whole_answer and not prompt.rstrip().endswith(written[: min(starts)].rstrip()):
        return False  # The JSON stands behind some marker that is not known here.
    # What ends the turn follows the last closer or bracket, and is no part of a reply.
    end = max(written.rfind(last) + len(last) for last in (form.closer or "}", "}]"))
    parser = ReplyParser(Thinking.OVER, form, schemas_of(tools))
    return parser.feed(written[min(starts) : end], last=True).tool_calls == calls
