"""Finding stop strings, which may span tokens and end within one, in the text that a sequence has generated."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from tinsmith.errors import UserError

BROKEN_CHARACTER = "\ufffd"
LONGEST_CHARACTER = 4
"""In bytes."""


class Vocabulary:
    """The text of tokens, special ones included. The tokenizer is read when a job first has stop strings."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "tokenizer.json"
        self._characters: dict[int, frozenset[str]] = {}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        try:
            return Tokenizer.from_file(str(self._file))
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"Stop strings need the model's tokenizer.json ({error}); use token ids.") from None

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def characters(self, token: int) -> frozenset[str]:
        """What a token can add to a text. It is decoded twice over, as decoders drop a space at the very start."""
        if token not in self._characters:
            self._characters[token] = frozenset(self.text([token, token]))
        return self._characters[token]


class StopStrings:
    """Looks for stop strings in one sequence's reply, token by token.

    To keep that cheap, only the last few tokens are decoded, and only when the newest could complete a stop.
    """

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str]) -> None:
        self._vocabulary = vocabulary
        self._stops = stops
        self._endings = {BROKEN_CHARACTER, *(stop[-1] for stop in stops)}
        # A token has at least one byte. The oldest tokens may be part of a character, so a margin is added.
        longest = max(len(stop.encode(errors="replace")) for stop in stops)
        self._recent: deque[int] = deque(maxlen=longest + LONGEST_CHARACTER)

    def ends_with(self, token: int) -> bool:
        """Take the reply's next token, and say whether its text now holds a stop."""
        characters = self._vocabulary.characters(token)
        if characters:  # A model's vocabulary may be padded with ids that have no text.
            self._recent.append(token)
        if self._endings.isdisjoint(characters):
            return False
        text = self._recent_text()
        return any(stop in text for stop in self._stops)

    def _recent_text(self) -> str:
        """Some decoders give up on a whole run of byte tokens if it begins within a character, so skip its bytes."""
        tokens = list(self._recent)
        if len(tokens) != self._recent.maxlen:  # They are the whole reply.
            return self._vocabulary.text(tokens)
        for skipped in range(LONGEST_CHARACTER):
            text = self._vocabulary.text(tokens[skipped:])
            if not text.startswith(BROKEN_CHARACTER):
                break
        return text
