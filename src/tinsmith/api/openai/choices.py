"""From sampled tokens to the text and logprobs of OpenAI's choices, whole or as a stream of deltas."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tinsmith.protocol.sampling import Completion, PromptScores, SampleJob, TokenScores
from tinsmith.weights.tokenizer import Tokenizer

BROKEN_CHARACTER = "\ufffd"
LOWEST_LOGPROB = -9999.0
"""JSON has no infinity."""
MAX_PENDING_TOKENS = 8
"""After this many, a broken character is taken to be what the model wrote, and not half of a whole one."""


@dataclass(frozen=True)
class Token:
    """One token as OpenAI's logprobs show it."""

    text: str
    offset: int
    """Where its text starts in the choice's text."""
    logprob: float | None
    top: list[tuple[str, float]] | None
    """The likeliest tokens in its place, with their logprobs."""


@dataclass(frozen=True)
class ChoiceDelta:
    """The text and tokens that one choice has gained since its last delta."""

    index: int
    text: str
    tokens: list[Token]
    finish_reason: str | None
    token_ids: list[int] = field(default_factory=list)
    """All that were sampled, with those of the stop."""


class Detokenizer:
    """Turns tokens into text one at a time.

    A token's text depends on its neighbours, through leading spaces and characters that span several tokens. So each
    is decoded behind the tokens before it.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._context: list[int] = list(before)
        """The last tokens whose text has been returned."""
        # Some decoders give up on a whole run of byte tokens if it begins within a character.
        while self._decode(self._context).startswith(BROKEN_CHARACTER):
            del self._context[0]
        self._pending: list[int] = []
        """The tokens after those, which do not make a whole character yet."""

    def peek(self, *tokens: int) -> str:
        """The text of the pending tokens and these, without adding them."""
        returned = self._decode(self._context)
        text = self._decode([*self._context, *self._pending, *tokens])
        return text[len(returned) :]

    def add(self, token: int) -> str:
        """The text that the token completes, which may be none."""
        text = self.peek(token)
        self._pending.append(token)
        unfinished = text.endswith(BROKEN_CHARACTER) and len(self._pending) < MAX_PENDING_TOKENS
        if not text or unfinished:
            return ""
        self._context = self._pending
        self._pending = []
        return text

    def top(self, scores: TokenScores | None, row: int) -> list[tuple[str, float]]:
        """The text and logprob of each candidate for the next token."""
        if scores is None:
            return []
        candidates = zip(scores.ids[row].tolist(), scores.logprobs[row].tolist(), strict=True)
        return [(self.peek(token), max(logprob, LOWEST_LOGPROB)) for token, logprob in candidates]


class Choice:
    """Turns one sampled sequence into deltas, as its tokens arrive.

    The end token and the stop string are left out, so text that may begin a stop string is held back.
    """

    def __init__(self, index: int, job: SampleJob, speller: Detokenizer, offset: int = 0) -> None:
        self._index = index
        self._job = job
        self._detokenizer = speller
        self._offset = offset
        """Where the held text starts."""
        self._held_text = ""
        self._held_tokens: list[Token] = []

    def extend(self, piece: Completion) -> ChoiceDelta:
        tokens = piece.tokens.tolist()
        logprobs = piece.logprobs.tolist()
        if piece.stop_reason == "stop" and tokens and tokens[-1] in self._job.stop_tokens:
            tokens.pop()
        for row, token in enumerate(tokens):
            top = self._detokenizer.top(piece.top_k, row)
            text = self._detokenizer.add(token)
            offset = self._offset + len(self._held_text)
            self._held_tokens.append(Token(text, offset, max(logprobs[row], LOWEST_LOGPROB), top))
            self._held_text += text
        finished = bool(piece.stop_reason)
        if finished:
            self._held_text += self._detokenizer.peek()
        return self._release(self._releasable_length(finished), piece)

    def _releasable_length(self, finished: bool) -> int:
        """How much of the held text lies before a stop string, or before what may still become one."""
        text = self._held_text
        stops = self._job.stop_strings
        stop_starts = [text.index(stop) for stop in stops if stop in text]
        if stop_starts:
            return min(stop_starts)
        if not finished:
            for start in range(len(text)):
                if any(stop.startswith(text[start:]) for stop in stops):
                    return start
        return len(text)

    def _release(self, length: int, piece: Completion) -> ChoiceDelta:
        tokens = self._held_tokens
        if length < len(self._held_text):
            tokens = [token for token in tokens if token.offset < self._offset + length]
        delta = ChoiceDelta(self._index, self._held_text[:length], tokens, piece.stop_reason, piece.tokens.tolist())
        self._held_text = self._held_text[length:]
        self._held_tokens = self._held_tokens[len(tokens) :]
        self._offset += length
        return delta


def echo(tokenizer: Tokenizer, job: SampleJob, scores: PromptScores | None) -> tuple[str, list[Token]]:
    """The prompt as the start of a choice. Its first token has no logprob."""
    detokenizer = Detokenizer(tokenizer)
    tokens = []
    offset = 0
    for position, token in enumerate(job.prompt.tolist()):
        logprob = None
        top = None
        if scores is not None and position > 0:
            logprob = max(float(scores.logprobs[position - 1]), LOWEST_LOGPROB)
            top = detokenizer.top(scores.top_k, position - 1)
        text = detokenizer.add(token)
        tokens.append(Token(text, offset, logprob, top))
        offset += len(text)
    return "".join(token.text for token in tokens) + detokenizer.peek(), tokens
