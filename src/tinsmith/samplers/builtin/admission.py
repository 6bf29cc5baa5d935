"""The way from the queue to a seat: who goes next, chunked prefill, and branching a prompt into its samples."""

from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from tinsmith.protocol.sampling import PromptScores
from tinsmith.samplers.builtin.jobs import Job, Sequence
from tinsmith.samplers.builtin.pages import PagePool
from tinsmith.samplers.builtin.runner import BASE, PrefillChunk, Runner
from tinsmith.samplers.builtin.running import RunningBatch


@dataclass(eq=False)
class SequenceGroup:
    """Samples with one context: those of a new job, or one that lost its seat."""

    job: Job
    samples: deque[Sequence]
    tokens: np.ndarray
    """The context less its last token, which each sample feeds to its own first decode step."""
    pages: list[int] = field(default_factory=list)
    cached: int = 0

    @property
    def ready(self) -> bool:
        return self.cached == len(self.tokens)


class Admission:
    def __init__(self, runner: Runner, pool: PagePool, seats: RunningBatch) -> None:
        self._runner, self._limits, self._pool, self._seats = runner, runner.limits, pool, seats
        self._queues: dict[int, deque[SequenceGroup]] = {}
        """By snapshot, the one that was served longest ago first."""
        self._started: list[SequenceGroup] = []
        """The groups that hold pages."""
        self._served: Counter[int] = Counter()
        """How many samples each snapshot has started since it came into use."""

    @property
    def waiting(self) -> int:
        return sum(len(group.samples) for groups in (self._started, *self._queues.values()) for group in groups)

    def add(self, samples: list[Sequence], *, first: bool = False) -> None:
        self._enqueue(SequenceGroup(samples[0].job, deque(samples), samples[0].context[:-1]), first)

    def remove(self, job: Job) -> None:
        for group in [group for group in self._started if group.job is job]:
            self._release(group)
        handle = job.snapshot.handle
        self._queues[handle] = deque(group for group in self._queues.get(handle, ()) if group.job is not job)
        if not self._queues[handle]:
            del self._queues[handle]

    def give_back_pages(self) -> bool:
        """Send the group that started last back to the queue, if there is one."""
        if not self._started:
            return False
        group = self._started[-1]
        self._release(group)
        self._enqueue(group, first=True)
        return True

    def prefill(self) -> list[tuple[Job, PromptScores]]:
        """Run one chunk of prefill, and return the scores that came of it."""
        planned = sorted(self._plan(), key=lambda entry: entry[1].snapshot)
        if not planned:
            return []
        results = self._runner.prefill([piece for _, piece in planned])
        return [(job, scores) for (job, _), scores in zip(planned, results, strict=True) if scores is not None]

    def seat(self) -> None:
        """Seat the samples of prefilled groups. They share its full pages, and each gets a copy of the rest."""
        copies: list[tuple[int, int]] = []
        for group in [group for group in self._started if group.ready]:
            shared = group.pages[: group.cached // self._pool.page_size]
            while len(group.samples) > 1 and self._seats.vacant and self._pool.available > len(self._seats.samples):
                self._pool.hold(shared)
                own = self._pool.take(1)
                copies.extend(zip(group.pages[len(shared) :], own, strict=False))
                self._seats.add(group.samples.popleft(), shared + own)
            if len(group.samples) == 1 and self._seats.vacant:
                self._seats.add(group.samples.pop(), group.pages)
                self._started.remove(group)
        if copies:
            self._runner.copy_pages(*zip(*copies, strict=True))

    def _plan(self) -> list[tuple[Job, PrefillChunk]]:
        planned: list[tuple[Job, PrefillChunk]] = []
        budget = self._limits.prefill_tokens
        unfinished = deque(group for group in self._started if not group.ready)
        # A full house prefills in bulk once its stock is seated, not a little for each seat that falls vacant.
        may_start = not any(group.ready for group in self._started)
        while budget and (group := unfinished.popleft() if unfinished else self._start() if may_start else None):
            if planned and group.job.snapshot.base != planned[0][0].snapshot.base:
                break
            if not group.ready:
                piece = self._next_piece(group, budget)
                planned.append((group.job, piece))
                budget -= len(piece.tokens)
        return planned

    def _next_piece(self, group: SequenceGroup, budget: int) -> PrefillChunk:
        start, handle = group.cached, group.job.snapshot.handle
        end = group.cached = min(len(group.tokens), start + budget)
        # Remembered before they are filled, so that equal prompts which arrive together are computed once.
        self._pool.remember(handle, group.tokens[:end], group.pages)
        pages = np.array(group.pages[: self._pool.pages_for(end)], np.int32)
        return PrefillChunk(handle, group.tokens[start:end], start, pages, group.job.scoring_through(end))

    def _start(self) -> SequenceGroup | None:
        """Give pages to the next group. Nobody overtakes one that does not fit, so a long prompt cannot starve."""
        promised = sum(len(group.samples) for group in self._started)
        if not self._queues or promised > self._seats.vacant + self._limits.max_sequences // 4:
            return None
        load = Counter(self._seats.snapshot[self._seats.ticket > 0].tolist())
        for group in self._started:
            load[group.job.snapshot.handle] += len(group.samples)
        handle = self._next_snapshot(load)
        if handle is None or not self._reserve(self._queues[handle][0], others=load.total()):
            return None
        queue = self._queues.pop(handle)
        group = queue.popleft()
        if queue:
            self._queues[handle] = queue
        self._started.append(group)
        self._served = Counter({snapshot: self._served[snapshot] for snapshot in load})
        self._served[handle] += len(group.samples)
        return group

    def _next_snapshot(self, load: Counter[int]) -> int | None:
        """The waiting snapshot with the fewest samples under way.

        If that would be one snapshot too many, those in use may each start a full house, and then must make way.
        """
        handle = min(self._queues, key=load.__getitem__)
        if len({*load, handle} - {BASE}) <= self._limits.snapshots:
            return handle
        allowed = (h for h in self._queues if h in load and self._served[h] < self._limits.max_sequences)
        return min(allowed, key=load.__getitem__, default=None)

    def _reserve(self, group: SequenceGroup, others: int) -> bool:
        job, pool = group.job, self._pool
        # A position can be scored only if the one before it is computed.
        reusable = group.tokens[: job.next_scored - 1] if job.next_scored < len(job.request.prompt) else group.tokens
        found = pool.find(job.snapshot.handle, reusable)
        missing = pool.pages_for(len(group.tokens)) - len(found)
        # Each sample should have a page to grow into, or it would soon be preempted.
        if others and missing + pool.count_idle(found) + others + len(group.samples) > pool.available:
            return False
        pool.hold(found)
        group.pages, group.cached = found + pool.take(missing), len(found) * pool.page_size
        if job.cached_tokens is None:
            job.cached_tokens = group.cached
        return True

    def _enqueue(self, group: SequenceGroup, first: bool) -> None:
        queue = self._queues.setdefault(group.job.snapshot.handle, deque())
        queue.insert(0 if first else len(queue), group)

    def _release(self, group: SequenceGroup) -> None:
        self._started.remove(group)
        self._pool.release(group.pages)
        group.pages, group.cached = [], 0
