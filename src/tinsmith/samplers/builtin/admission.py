"""The way from the waiting queue to the running batch: who goes next, chunked prefill, and forking a prompt."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tinsmith.protocol.sampling import PromptScores
from tinsmith.samplers.builtin.cache import Reservation, SequenceCache
from tinsmith.samplers.builtin.jobs import Job, Sequence
from tinsmith.samplers.builtin.runner import BASE, PrefillChunk, Runner
from tinsmith.samplers.builtin.running import RunningBatch


@dataclass(eq=False)
class SequenceGroup:
    """Sequences with one context, which is prefilled once: all those of a new job, or one that was preempted."""

    job: Job
    sequences: deque[Sequence]
    tokens: np.ndarray
    """The context less its last token, which each sequence feeds to its own first decode step."""
    cached: int = 0
    """How many of the tokens are in the cache, or in a prefill chunk that has been planned."""

    @property
    def ready(self) -> bool:
        return self.cached == len(self.tokens)


class Admission:
    """Takes groups of sequences from the waiting queue, prefills them, and adds them to the running batch.

    A group is *waiting* until it gets room in the cache, and is then *started*. Once it is prefilled it is *ready*,
    and its sequences are admitted as slots come free. Snapshots take turns, so that no tenant starves another.
    """

    def __init__(self, runner: Runner, cache: SequenceCache, running: RunningBatch) -> None:
        self._runner = runner
        self._limits = runner.limits
        self._cache = cache
        self._running = running
        self._waiting: dict[int, deque[SequenceGroup]] = {}
        """The waiting queue, by snapshot. The snapshot that was served longest ago comes first."""
        self._started: dict[SequenceGroup, Reservation] = {}
        """In the order in which they started."""
        self._served: Counter[int] = Counter()
        """How many sequences each snapshot has started since it came into use."""

    @property
    def waiting(self) -> int:
        """The number of sequences that are not in the running batch yet."""
        groups = list(self._started)
        for queue in self._waiting.values():
            groups.extend(queue)
        return sum(len(group.sequences) for group in groups)

    def add(self, samples: list[Sequence], *, first: bool = False) -> None:
        """Queue sequences that have the same context."""
        group = SequenceGroup(samples[0].job, deque(samples), samples[0].context[:-1])
        self._enqueue(group, first)

    def remove(self, job: Job) -> None:
        for group in list(self._started):
            if group.job is job:
                self._release(group)
        handle = job.snapshot.handle
        others = deque(group for group in self._waiting.get(handle, ()) if group.job is not job)
        if others:
            self._waiting[handle] = others
        else:
            self._waiting.pop(handle, None)

    def requeue_newest(self) -> bool:
        """Free the cache of the group that started last, and send it back to the queue. Returns whether one had."""
        if not self._started:
            return False
        group = next(reversed(self._started))
        self._release(group)
        self._enqueue(group, first=True)
        return True

    def prefill(self) -> list[tuple[Job, PromptScores]]:
        """Run one batch of prefill chunks, and return the prompt scores that came of it."""
        chunks = self._plan()
        if not chunks:
            return []
        groups = sorted(chunks, key=lambda group: group.job.snapshot.handle)
        results = self._runner.prefill([chunks[group] for group in groups])
        scored = []
        for group, scores in zip(groups, results, strict=True):
            self._cache.slide_window(self._started[group], group.cached)
            if scores is not None:
                scored.append((group.job, scores))
        return scored

    def admit(self) -> None:
        """Add the sequences of ready groups to the running batch. A group's last one takes over its reservation."""
        running = self._running
        for group, reservation in list(self._started.items()):
            if not group.ready:
                continue
            while len(group.sequences) > 1 and running.free_slots and self._cache.can_fork(len(running.sequences)):
                slot = running.add(group.sequences.popleft())
                self._cache.fork(reservation, slot)
            if len(group.sequences) == 1 and running.free_slots:
                slot = running.add(group.sequences.pop())
                self._cache.move(reservation, slot)
                del self._started[group]
        self._cache.finish_forks()

    def _plan(self) -> dict[SequenceGroup, PrefillChunk]:
        """The next chunk of as many groups as the token budget allows. All run on the same base weights."""
        chunks: dict[SequenceGroup, PrefillChunk] = {}
        budget = self._limits.prefill_tokens
        base = None
        for group in self._groups_to_prefill():
            if chunks and group.job.snapshot.base != base:
                break
            if group.ready:  # The prefix cache had all of it.
                continue
            base = group.job.snapshot.base
            chunks[group] = self._next_chunk(group, budget)
            budget -= len(chunks[group].tokens)
            if budget == 0:
                break
        return chunks

    def _groups_to_prefill(self) -> Iterator[SequenceGroup]:
        """The groups that are partly prefilled, and then waiting ones, each started only when it is asked for."""
        unfinished = [group for group in self._started if not group.ready]
        some_are_ready = len(unfinished) < len(self._started)
        yield from unfinished
        # While ready groups wait for slots, no more are started. So prefill runs in a few large batches, and not in
        # a small one for each slot that comes free.
        if some_are_ready:
            return
        while (group := self._start_next()) is not None:
            yield group

    def _next_chunk(self, group: SequenceGroup, budget: int) -> PrefillChunk:
        reservation = self._started[group]
        start = group.cached
        end = min(len(group.tokens), start + budget)
        group.cached = end
        # Cached before it is computed, so that equal prompts which arrive together are computed once.
        self._cache.cache_prefix(reservation, group.tokens[:end])
        return PrefillChunk(
            snapshot=group.job.snapshot.handle,
            tokens=group.tokens[start:end],
            start=start,
            pages=self._cache.prefill_pages(reservation, end),
            scoring=group.job.scoring_through(end),
        )

    def _start_next(self) -> SequenceGroup | None:
        """Start the next group, if it fits. None overtakes one that does not, so a long prompt cannot starve."""
        if not self._waiting:
            return None
        # Prefill may run ahead of the free slots by a quarter of the batch.
        started_sequences = sum(len(group.sequences) for group in self._started)
        if started_sequences > self._running.free_slots + self._limits.max_sequences // 4:
            return None

        load = Counter(self._running.snapshots_in_use())
        for group in self._started:
            load[group.job.snapshot.handle] += len(group.sequences)
        handle = self._next_snapshot(load)
        if handle is None:
            return None
        group = self._waiting[handle][0]
        if not self._reserve(group, others=load.total()):
            return None

        queue = self._waiting.pop(handle)
        queue.popleft()
        if queue:
            self._waiting[handle] = queue  # It now comes last.
        self._served = Counter({snapshot: self._served[snapshot] for snapshot in load})
        self._served[handle] += len(group.sequences)
        return group

    def _next_snapshot(self, load: Counter[int]) -> int | None:
        """The waiting snapshot with the fewest sequences under way. `load` has that number for those in use.

        If that would be one snapshot too many, those in use may each start a whole batch, and must then make way.
        """
        handle = min(self._waiting, key=lambda snapshot: load[snapshot])
        in_use = {*load, handle} - {BASE}
        if len(in_use) <= self._limits.snapshots:
            return handle
        allowed = [
            snapshot
            for snapshot in self._waiting
            if snapshot in load and self._served[snapshot] < self._limits.max_sequences
        ]
        return min(allowed, key=lambda snapshot: load[snapshot], default=None)

    def _reserve(self, group: SequenceGroup, others: int) -> bool:
        """Start a group if the cache has room for it. `others` is the number of sequences under way."""
        job = group.job
        reusable = group.tokens
        if job.next_scored < len(job.request.prompt):
            # A position can be scored only if the one before it is computed.
            reusable = group.tokens[: job.next_scored - 1]
        prefix = self._cache.match_prefix(job.snapshot.handle, reusable)

        # Every sequence should have room to grow, or it would soon be preempted. A group that is alone always starts.
        headroom = others + len(group.sequences) if others else 0
        reservation = self._cache.reserve(prefix, len(group.tokens), headroom)
        if reservation is None:
            return False
        self._started[group] = reservation
        group.cached = prefix.length
        if job.cached_tokens is None:
            job.cached_tokens = prefix.length
        return True

    def _enqueue(self, group: SequenceGroup, first: bool) -> None:
        queue = self._waiting.setdefault(group.job.snapshot.handle, deque())
        if first:
            queue.appendleft(group)
        else:
            queue.append(group)

    def _release(self, group: SequenceGroup) -> None:
        self._cache.release(self._started.pop(group))
        group.cached = 0
