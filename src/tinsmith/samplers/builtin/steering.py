"""Penalties, biases and grammars: what a steered sequence remembers, and the edits to its logits that follow."""

import os
from collections.abc import Sequence
from functools import cache

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from tinsmith.protocol.grammars import raise_if_failed
from tinsmith.protocol.sampling import SampleJob
from tinsmith.samplers.builtin.runner import EDITED_ROWS, LogitEdits

MOST_MASK_THREADS = 8


class SteeringState:
    """What one sequence's prompt and reply so far mean for its next draw.

    It lists the tokens whose logits change, in order. Each such logit has its bias added. It is then divided by its
    divisor if it is positive and multiplied by it otherwise, and its penalty is subtracted.
    """

    def __init__(self, job: SampleJob, matcher: LLMatcher | None) -> None:
        """`matcher` is the job's compiled grammar, of which this takes a copy."""
        assert job.steering is not None
        self.steering = job.steering
        self.matcher = matcher.deep_copy() if matcher else None

        biased = np.array([token for token, _ in self.steering.logit_bias], np.int32)
        repeated = job.prompt if self.steering.repetition_penalty != 1 else job.prompt[:0]
        self.tokens = np.union1d(biased, repeated)
        self.bias = np.zeros(len(self.tokens), np.float32)
        self.bias[self.tokens.searchsorted(biased)] = [bias for _, bias in self.steering.logit_bias]
        self.divisor = np.ones(len(self.tokens), np.float32)
        self.divisor[self.tokens.searchsorted(repeated)] = self.steering.repetition_penalty
        self._counts = np.zeros(len(self.tokens), np.float32)
        """How often each token stands in the reply."""

    @property
    def penalty(self) -> np.ndarray:
        present = np.minimum(self._counts, 1)
        return self.steering.frequency_penalty * self._counts + self.steering.presence_penalty * present

    def add(self, token: int) -> None:
        """Take the reply's next token."""
        if self.matcher:
            self.matcher.consume_token(token)
        steering = self.steering
        if not (steering.frequency_penalty or steering.presence_penalty or steering.repetition_penalty != 1):
            return
        index = self.tokens.searchsorted(token)
        if index == len(self.tokens) or self.tokens[index] != token:
            self.tokens = np.insert(self.tokens, index, token)
            self.bias = np.insert(self.bias, index, 0)
            self.divisor = np.insert(self.divisor, index, 1)
            self._counts = np.insert(self._counts, index, 0)
        self.divisor[index] = steering.repetition_penalty
        self._counts[index] += 1

    def raise_if_failed(self) -> None:
        """A grammar may turn out too complex only at some token."""
        if self.matcher and self.steering.grammar:
            raise_if_failed(self.matcher, self.steering.grammar)


def logit_edits(states: dict[int, SteeringState]) -> list[LogitEdits]:
    """The edits for a step, whose steered rows are the keys of `states`."""
    rows = list(states)
    chunks = [rows[first : first + EDITED_ROWS] for first in range(0, len(rows), EDITED_ROWS)]
    return [_edits_of(chunk, [states[row] for row in chunk]) for chunk in chunks]


def _edits_of(rows: Sequence[int], states: Sequence[SteeringState]) -> LogitEdits:
    return LogitEdits(
        rows=np.array(rows, np.int32),
        min_p=np.array([state.steering.min_p for state in states], np.float32),
        allowed=_allowed_tokens(states),
        owners=np.repeat(np.arange(len(states), dtype=np.int32), [len(state.tokens) for state in states]),
        tokens=np.concatenate([state.tokens for state in states]),
        bias=np.concatenate([state.bias for state in states]),
        divisor=np.concatenate([state.divisor for state in states]),
        penalty=np.concatenate([state.penalty for state in states]),
    )


def _allowed_tokens(states: Sequence[SteeringState]) -> np.ndarray | None:
    matchers = [(state.matcher, row) for row, state in enumerate(states) if state.matcher]
    if not matchers:
        return None
    vocab_size = next(state.steering.grammar.vocab_size for state in states if state.steering.grammar)
    allowed = allocate_token_bitmask(len(states), vocab_size)
    fill_next_token_bitmask_par(_mask_threads(), matchers, allowed)
    return allowed


@cache
def _mask_threads() -> LLExecutor:
    return LLExecutor(min(MOST_MASK_THREADS, os.cpu_count() or 1))
