"""Compiling a `Grammar` with llguidance. The server tries each one in a child process before the worker gets it."""

import functools
import re
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tinsmith.errors import UserError
from tinsmith.protocol.sampling import Grammar

LONGEST_REASON = 300


@functools.lru_cache(8)
def token_trie(folder: Path, vocab_size: int, end_tokens: tuple[int, ...]) -> LLTokenizer:
    """The bytes of a model's tokens, as llguidance searches them. Building it takes a second or two."""
    try:
        source = (folder / "tokenizer.json").read_text(encoding="utf-8")
        return LLTokenizer(source, n_vocab=vocab_size, eos_token=list(end_tokens))
    except (OSError, ValueError) as error:
        raise UserError(f"This model's tokenizer cannot be held to a format: {_reason(str(error))}.") from None


def compile_grammar(folder: Path, grammar: Grammar) -> LLMatcher:
    """A matcher at the start of a reply. llguidance's own limits bound the work of each later token."""
    trie = token_trie(folder, grammar.vocab_size, grammar.end_tokens)
    matcher = LLMatcher(trie, grammar.lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # Only this finds a grammar that no reply fits.
    raise_if_failed(matcher, grammar)
    return matcher


def raise_if_failed(matcher: LLMatcher, grammar: Grammar) -> None:
    if matcher.is_error():
        error = matcher.get_error()
        raise UserError(f"{_at_fault(error, grammar)} cannot be enforced: {_reason(error)}.")


def _at_fault(error: str, grammar: Grammar) -> str:
    """A rule with a schema has a comment above it, which names that schema."""
    place = re.match(r"at (\d+)\(", error)
    if place:
        line_above = grammar.lark.split("\n")[int(place[1]) - 2]
        if line_above.startswith("// "):
            return line_above.removeprefix("// ")
    return grammar.option


def _reason(error: str) -> str:
    """llguidance's message, without the place in the grammar and the excerpt of it, which users never saw."""
    if error.startswith("NoExtension"):
        return "no text can complete the reply"
    message = re.split(r"\n *\d+ \| |\n<non-verbose", error)[0]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\. Enable '.*", "", message)
    return " ".join(message.split())[:LONGEST_REASON].rstrip(".")
