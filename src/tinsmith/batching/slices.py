"""The parts that a pass is cut into, and the scores that come back from them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tinsmith.protocol.images import images_within
from tinsmith.protocol.training import Examples, Segment


@dataclass(frozen=True)
class SegmentSlice:
    """Consecutive tokens of one segment. It remembers where they came from, so that their scores find the way back."""

    model_id: str
    examples: Examples
    segment: int
    """The segment's index in its pass."""
    start: int = 0
    """The index of its first token in that segment."""
    shared: int = 0
    """How many of its first tokens it takes from the slice before it. If any, each of the two is a single datum."""

    def __len__(self) -> int:
        return len(self.examples.tokens)

    def datums(self, start: int, stop: int) -> "SegmentSlice":
        first_token = self.start + int(self.examples.offsets[start])
        return replace(self, examples=self.examples.datums(start, stop), start=first_token)

    def tokens(self, start: int, stop: int) -> "SegmentSlice":
        """Some tokens, which need not be whole datums. A datum that is cut counts as a shorter one."""
        whole = self.examples
        examples = replace(
            whole,
            lengths=np.diff(np.unique(whole.offsets.clip(start, stop))),
            tokens=whole.tokens[start:stop],
            targets=whole.targets[start:stop],
            inputs={name: values[start:stop] for name, values in whole.inputs.items()},
            images=images_within(whole.images, start, stop),
        )
        return replace(self, examples=examples, start=self.start + start)


def whole_slices(segments: Iterable[Segment]) -> list[SegmentSlice]:
    """A pass before it is cut."""
    return [SegmentSlice(segment.model_id, segment.examples, index) for index, segment in enumerate(segments)]


def count_tokens(slices: Iterable[SegmentSlice]) -> int:
    return sum(len(each) for each in slices)


def count_rows(slices: Iterable[SegmentSlice]) -> int:
    """How many of the tokens are computed. A shared prefix counts once."""
    return sum(len(each) - each.shared for each in slices)


class PassScores:
    """The answer to a pass, filled in slice by slice. It starts at zero, so that ranks can add theirs up."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        shapes = [segment.examples.score_shape for segment in segments]
        sizes = [tokens * width for tokens, width in shapes]
        self.flat = np.zeros(sum(sizes), np.float32)
        """All the scores in one array, for a collective."""
        parts = np.split(self.flat, np.cumsum(sizes)[:-1])
        self.by_segment = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        """float32 [tokens, scores] for each segment, as views of `flat`."""

    def of(self, part: SegmentSlice) -> np.ndarray:
        """A slice's rows, as a view."""
        return self.by_segment[part.segment][part.start : part.start + len(part)]

    def write(self, slices: Iterable[SegmentSlice], scores: Iterable[np.ndarray]) -> None:
        for part, values in zip(slices, scores, strict=True):
            self.of(part)[:] = values
