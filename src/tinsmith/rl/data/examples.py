"""Rows as the examples that a run draws. Each is encoded when it is drawn, so that a large data set starts at once."""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from tinsmith.errors import UserError
from tinsmith.rl.config.shared import DataFiles
from tinsmith.rl.data.rows import Rows
from tinsmith.rl.tables import Row

T = TypeVar("T")
SAMPLED_ROWS = 1000
"""How many rows are checked at the start, of a data set that is too large to check whole."""


class NothingToLearnError(UserError):
    """The row is well formed, but has no reply to train on. Published data sets have a few, so it is left out."""


@dataclass(frozen=True)
class Encoding(Generic[T]):
    """How an algorithm makes an example of a row, and how long that may be."""

    encode: Callable[[Row], T]
    sequences: Callable[[T], Sequence[list[int]]]
    """The token sequences of an example."""
    max_tokens: int
    setting: str
    """The config key of `max_tokens`, for messages."""
    noun: str
    """What an example is called, for messages."""

    def length(self, example: T) -> int:
        return max(map(len, self.sequences(example)))


class Examples(Sequence[T]):
    """The examples of the rows at `indices`, or of all rows.

    Up to `data.check_rows` rows are all checked now, and the unusable ones are left out. Of more, only a sample is
    checked. A row that turns out to be unusable when it is drawn is then replaced by a random other one.
    """

    def __init__(
        self,
        rows: Rows,
        encoding: Encoding[T],
        data: DataFiles,
        indices: np.ndarray | None = None,
        may_be_empty: bool = False,
    ) -> None:
        self._rows = rows
        self._encoding = encoding
        self._refuse_overlong = data.overlong == "refuse"
        self._indices = np.arange(len(rows)) if indices is None else indices
        self.all_checked = len(self._indices) <= data.check_rows
        self.overlong = 0
        """How many of the checked rows had too many tokens."""
        self.empty: list[str] = []
        """What was said of each checked row that had nothing to learn."""
        self.longest: T | None = None
        self._digest = hashlib.sha256()

        checked = self._indices
        if not self.all_checked:
            checked = checked[np.linspace(0, len(checked) - 1, min(SAMPLED_ROWS, len(checked)), dtype=int)]
        self.checked = len(checked)
        usable = np.array([self._check(rows[index]) for index in checked.tolist()], bool)
        if len(checked) and not usable.any() and not (may_be_empty and self.all_checked):
            raise self._none_usable(rows[checked[0]])
        if self.all_checked:
            self._indices = checked[usable]

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        place = range(len(self))[index]
        replacements = np.random.default_rng(place)
        while True:
            with contextlib.suppress(NothingToLearnError):
                example = self._encode(self._rows[self._indices[place].item()])
                if example is not None:
                    return example
            place = replacements.integers(len(self))

    @property
    def fingerprint(self) -> str:
        """Tells one set of examples from another. It is stored in `state.json`."""
        digest = self._digest.hexdigest()[:12]
        if self.all_checked:
            return f"{len(self)} with the digest {digest}"
        return f"{len(self)} with a sample's digest {digest}"

    @property
    def notes(self) -> list[str]:
        """What a person should know of how the rows were read."""
        notes = []
        if self.empty:
            notes.append(f"{len(self.empty)} left out for having nothing to train on. The first: {self.empty[0]}")
        if not self.all_checked:
            notes.append(
                f"Of {len(self)} rows, only {self.checked} were checked and counted; see data.check_rows. The others "
                "are checked when they are drawn, and a random row takes the place of one that is left out."
            )
        return notes

    def _encode(self, row: Row) -> T | None:
        """`None` for a row that has too many tokens."""
        encoding = self._encoding
        example = encoding.encode(row)
        length = encoding.length(example)
        if length <= encoding.max_tokens:
            return example
        if self._refuse_overlong:
            raise UserError(
                f"{row.where} has a {encoding.noun} of {length} tokens; "
                f'raise {encoding.setting} from {encoding.max_tokens}, or set data.overlong to "filter".'
            )
        return None

    def _check(self, row: Row) -> bool:
        """Count a row, and say whether it is usable."""
        try:
            example = self._encode(row)
        except NothingToLearnError as error:
            self.empty.append(str(error))
            return False
        if example is None:
            self.overlong += 1
            return False
        for tokens in self._encoding.sequences(example):
            self._digest.update(repr(tokens).encode())
        if self.longest is None or self._encoding.length(example) > self._encoding.length(self.longest):
            self.longest = example
        return True

    def _none_usable(self, first: Row) -> UserError:
        if not self.overlong:
            return UserError(f"No row has anything to train on: {self.empty[0]}")
        encoding = self._encoding
        return UserError(f"Every {encoding.noun} from {first.where} on is longer than {encoding.setting}; raise it.")
