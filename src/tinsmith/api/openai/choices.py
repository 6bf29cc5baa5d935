"""From sampled tokens to the text and logprobs of OpenAI's choices, whole or piece by piece."""

from collections.abc import Sequence
from dataclasses import dataclass

from tinsmith.protocol.sampling import Completion, PromptScores, SampleJob, TokenScores
from tinsmith.weights.tokenizer import Tokenizer

BROKEN_CHARACTER = "\ufffd"
LOWEST_LOGPROB = -9999.0
"""JSON has no infinity."""


@dataclass(frozen=True)
class Token:
    text: str
    offset: int
    logprob: float | None
    top: list[tuple[str, float]] | None


@dataclass(frozen=True)
class ChoiceDelta:
    """What one choice has gained."""

    index: int
    text: str
    tokens: list[Token]
    finish_reason: str | None


class Detokenizer:
    """The text that each token adds. That depends on its neighbours: by spaces, and where a character is split."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._spelt: list[int] = list(before)
        self._waiting: list[int] = []

    def peek(self, *tokens: int) -> str:
        return self._decode([*self._spelt, *self._waiting, *tokens])[len(self._decode(self._spelt)) :]

    def add(self, token: int) -> str:
        text = self.peek(token)
        self._waiting.append(token)
        if not text or (text.endswith(BROKEN_CHARACTER) and len(self._waiting) < 8):
            return ""
        self._spelt, self._waiting = self._waiting, []
        return text

    def top(self, scores: TokenScores | None, row: int) -> list[tuple[str, float]]:
        pairs = zip(scores.ids[row].tolist(), scores.logprobs[row].tolist(), strict=True) if scores else ()
        return [(self.peek(token), max(logprob, LOWEST_LOGPROB)) for token, logprob in pairs]


class Choice:
    """One sample. The end token and the stop string are left out, and what may begin a stop string is held back."""

    def __init__(self, index: int, job: SampleJob, speller: Detokenizer, offset: int = 0) -> None:
        self._index, self._job, self._detokenizer = index, job, speller
        self._offset = offset
        """Where the held text starts."""
        self._text = ""
        self._tokens: list[Token] = []

    def extend(self, piece: Completion) -> ChoiceDelta:
        tokens, logprobs = piece.tokens.tolist(), piece.logprobs.tolist()
        if piece.stop_reason == "stop" and tokens and tokens[-1] in self._job.stop_tokens:
            tokens.pop()
        for row, token in enumerate(tokens):
            top, text = self._detokenizer.top(piece.top_k, row), self._detokenizer.add(token)
            self._tokens.append(Token(text, self._offset + len(self._text), max(logprobs[row], LOWEST_LOGPROB), top))
            self._text += text
        if piece.stop_reason:
            self._text += self._detokenizer.peek()
        stops = [start for stop in self._job.stop_strings if (start := self._text.find(stop)) >= 0]
        cut = min(stops) if stops else len(self._text) - (0 if piece.stop_reason else self._held())
        whole = cut == len(self._text)
        released = [token for token in self._tokens if whole or token.offset < self._offset + cut]
        gained = ChoiceDelta(self._index, self._text[:cut], released, piece.stop_reason)
        self._text, self._tokens, self._offset = self._text[cut:], self._tokens[len(released) :], self._offset + cut
        return gained

    def _held(self) -> int:
        """The length of the longest ending of the text that a stop string starts with."""
        text, stops = self._text, self._job.stop_strings
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in stops))
        return len(text) - next(starts, len(text))


def echo(tokenizer: Tokenizer, job: SampleJob, scores: PromptScores | None) -> tuple[str, list[Token]]:
    """The prompt as the start of a choice. Its first token has no logprob."""
    detokenizer, tokens, offset = Detokenizer(tokenizer), [], 0
    for position, token in enumerate(job.prompt.tolist()):
        logprob, top = None, None
        if scores is not None and position:
            logprob = max(float(scores.logprobs[position - 1]), LOWEST_LOGPROB)
            top = detokenizer.top(scores.top_k, position - 1)
        tokens.append(Token(detokenizer.add(token), offset, logprob, top))
        offset += len(tokens[-1].text)
    return "".join(token.text for token in tokens) + detokenizer.peek(), tokens
