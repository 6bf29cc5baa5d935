"""Writing a grammar in llguidance's dialect of Lark. Users' text enters it only as JSON."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tinsmith.errors import UserError
from tinsmith.protocol.wire import limits
from tinsmith.weights.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def _containing(marker: str) -> str:
    return f"({ANY_TEXT} {literal(marker)} {ANY_TEXT})"


class Lark:
    """A grammar that is being written. Each method adds what it needs, and returns an expression for use in rules.

    llguidance's lexer is greedy and never goes back. So free text and the marker that ends it are one terminal, unless
    the marker is a token of its own.
    """

    def __init__(self, tokenizer: Tokenizer, option: str) -> None:
        self._tokenizer = tokenizer
        self._option = option
        self._definitions: list[str] = []
        self._size = 0

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._definitions])

    def rule(self, expression: str) -> str:
        return self._define("rule", expression)

    def terminal(self, expression: str) -> str:
        return self._define("TERMINAL", expression)

    def json(self, schema: Mapping[str, Any], style: Mapping[str, Any], label: str) -> str:
        """A value that fits a schema. `style` has llguidance's options, and `label` names the schema in a refusal."""
        source = json.dumps({**schema, "x-guidance": style})
        return self._define("rule", f"%json {source}", comment=f"// {label}\n")

    def marker(self, text: str) -> str:
        """Such as `<think>`: the model's token for it if there is one, and otherwise its letters."""
        token = self._tokenizer.token_id(text)
        return literal(text) if token is None else f"<[{token}]>"

    def text_without(self, marker: str) -> str:
        return self.terminal(f"{ANY_TEXT} & ~{_containing(marker)}")

    def text_through(self, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        before = self.text_without(marker)
        if self._tokenizer.token_id(marker) is None:
            return self.terminal(f"{before} {literal(marker)}")
        return f"{before} {self.marker(marker)}"

    def _define(self, kind: str, expression: str, comment: str = "") -> str:
        self._size += len(expression)
        if self._size > limits.GRAMMAR_CHARACTERS:
            raise UserError(f"{self._option} comes to a grammar of over {limits.GRAMMAR_CHARACTERS:,} characters.")
        name = f"{kind}_{len(self._definitions)}"
        self._definitions.append(f"{comment}{name}: {expression}")
        return name
