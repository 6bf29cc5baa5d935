"""The way from the waiting queue to the running batch: who goes next, chunked prefill, and forking a prompt."""

from collections import Counter, deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tinsmith.protocol.sampling import PromptScores
from tinsmith.samplers.builtin.cache import Reservation, SequenceCache
from tinsmith.samplers.builtin.jobs import Job, Sequence
from tinsmith.samplers.builtin.runner import BASE, PrefillChunk, Runner
from tinsmith.samplers.builtin.running import RunningBatch

DECODE_STEPS_PER_PREFILL = 8
"""A full batch of prefill takes far longer than a decode step, so a session that only decodes gets several of those."""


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


class QueueKey(NamedTuple):
    """The groups of one session on one snapshot wait in one queue, and start in order."""

    session: str
    snapshot: int


class Admission:
    """Takes groups of sequences from the waiting queue, prefills them, and adds them to the running batch.

    A group is *waiting* until it gets room in the cache, and is then *started*. Once it is prefilled it is *ready*,
    and its sequences are admitted as slots come free. The session with the fewest sequences goes first, and within a
    session the snapshot with the fewest, so that no backlog starves another.
    """

    def __init__(self, runner: Runner, cache: SequenceCache, running: RunningBatch) -> None:
        self._runner = runner
        self._limits = runner.limits
        self._cache = cache
        self._running = running
        self._waiting: dict[QueueKey, deque[SequenceGroup]] = {}
        """The waiting queue. The part that was served longest ago comes first."""
        self._started: dict[SequenceGroup, Reservation] = {}
        """In the order in which they started."""
        self._served: Counter[int] = Counter()
        """How many sequences each snapshot has started since it came into use."""
        self._jobs: Counter[str] = Counter()
        """How many open jobs each session has, if it has any."""
        self._newcomers_first = False
        self._decode_steps_owed = 0
        self.refused: str | None = None
        """The session whose next group found no room in the cache at the last attempt to start one."""

    def open(self, job: Job) -> None:
        """Queue a new job. Its session has a share of the sampler until its last job is closed."""
        self._jobs[job.session] += 1
        self.add(job.make_sequences())

    def close(self, job: Job) -> None:
        self._jobs[job.session] -= 1
        if not self._jobs[job.session]:
            del self._jobs[job.session]

    @property
    def is_shared(self) -> bool:
        """Whether several sessions have work."""
        return len(self._jobs) > 1

    def session_loads(self) -> Counter[str]:
        """How many sequences each session has under way: running or started."""
        loads = self._running.by_session.copy()
        for group in self._started:
            loads[group.job.session] += len(group.sequences)
        return loads

    def ready_groups(self) -> list[SequenceGroup]:
        return [group for group in self._started if group.ready]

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
        key = QueueKey(job.session, job.snapshot.handle)
        others = deque(group for group in self._waiting.get(key, ()) if group.job is not job)
        if others:
            self._waiting[key] = others
        else:
            self._waiting.pop(key, None)

    def requeue_newest(self, session: str | None = None) -> bool:
        """Free the cache of the group that started last, of one session or of any, and send it back to the queue.

        Returns whether there was one.
        """
        for group in reversed(self._started):
            if session in (None, group.job.session):
                self._release(group)
                self._enqueue(group, first=True)
                return True
        return False

    def start_refused(self) -> None:
        """Try again to start the group that was `refused`."""
        self._start_next(skipped=self._jobs.keys() - {self.refused})

    def prefill(self) -> list[tuple[Job, PromptScores]]:
        """Run one batch of prefill chunks, and return the prompt scores that came of it."""
        if self._decode_steps_owed and self._a_session_only_decodes():
            self._decode_steps_owed -= 1
            self.refused = None
            return []
        chunks = self._plan()
        self._decode_steps_owed = 0
        if self.is_shared and sum(len(chunk.tokens) for chunk in chunks.values()) == self._limits.prefill_tokens:
            self._decode_steps_owed = DECODE_STEPS_PER_PREFILL
        if not chunks:
            return []
        groups = sorted(chunks, key=lambda group: group.job.snapshot.handle)
        results = self._runner.prefill([chunks[group] for group in groups])
        self._cache.finish_prefill()
        scored = []
        for group, scores in zip(groups, results, strict=True):
            self._cache.slide_window(self._started[group], group.cached)
            if scores is not None:
                scored.append((group.job, scores))
        return scored

    def admit(self) -> None:
        """Add the sequences of ready groups to the running batch, while it has free slots."""
        if not self._running.free_slots:
            return
        if self.is_shared:
            self._admit_in_turns()
        else:
            self._admit_in_order()
        self._cache.finish_forks()

    def can_admit(self, group: SequenceGroup) -> bool:
        """Whether a ready group has a sequence that lacks only a slot."""
        if len(group.sequences) > 1:
            return self._cache.can_fork(len(self._running.sequences))
        return bool(group.sequences)

    def _admit_in_order(self) -> None:
        for group in list(self._started):
            while group.ready and self.can_admit(group):
                self._admit_one(group)
                if not self._running.free_slots:
                    return

    def _admit_in_turns(self) -> None:
        """Each free slot goes to the session that has the fewest. Of equals, the one with less under way gets it."""
        slots = self._running.by_session
        loads = self.session_loads()
        groups = self.ready_groups()
        while groups and self._running.free_slots:
            group = min(groups, key=lambda one: (slots[one.job.session], loads[one.job.session]))
            if self.can_admit(group):
                self._admit_one(group)
            else:
                groups.remove(group)

    def _admit_one(self, group: SequenceGroup) -> None:
        """A group's last sequence takes over its reservation."""
        slot = self._running.add(group.sequences.popleft())
        if group.sequences:
            self._cache.fork(self._started[group], slot)
        else:
            self._cache.move(self._started.pop(group), slot)

    def _a_session_only_decodes(self) -> bool:
        prefilling = {key.session for key in self._waiting} | {group.job.session for group in self._started}
        return any(session not in prefilling for session in self._running.by_session)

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
            chunk = self._next_chunk(group, budget)
            if chunk is None:
                continue
            base = group.job.snapshot.base
            chunks[group] = chunk
            budget -= len(chunk.tokens)
            if budget == 0:
                break
        return chunks

    def _groups_to_prefill(self) -> Iterator[SequenceGroup]:
        """The groups that are partly prefilled, and then waiting ones, each started only when it is asked for."""
        self.refused = None
        # While a session's ready groups wait for slots, it starts no more. So prefill runs in a few large batches, and
        # not in a small one for each slot that comes free.
        stocked = set()
        unfinished = []
        for started in self._started:
            if started.ready:
                stocked.add(started.job.session)
            else:
                unfinished.append(started)
        if self.is_shared and unfinished:
            # In every other step, sessions with nothing under way go ahead of a long prompt.
            self._newcomers_first = not self._newcomers_first
            while self._newcomers_first and (group := self._start_next(skipped=self.session_loads())) is not None:
                yield group
        yield from unfinished
        if len(stocked) == len(self._jobs):
            return
        while (group := self._start_next(skipped=stocked)) is not None:
            yield group

    def _next_chunk(self, group: SequenceGroup, budget: int) -> PrefillChunk | None:
        end = min(len(group.tokens), group.cached + budget)
        chunk = self._cache.plan_chunk(self._started[group], group.tokens, group.cached, end)
        if chunk is None:
            return None
        group.cached += len(chunk.tokens)
        return replace(chunk, scoring=group.job.scoring_through(group.cached))

    def _start_next(self, skipped: Container[str]) -> SequenceGroup | None:
        """Start the next group, if it fits. None overtakes one that does not, so a long prompt cannot starve."""
        self.refused = None
        if not self._waiting:
            return None
        session_loads = self.session_loads()
        candidates = self._queues_that_may_start(session_loads, skipped)
        if not candidates:
            return None

        load = Counter(self._running.snapshots_in_use())
        for group in self._started:
            load[group.job.snapshot.handle] += len(group.sequences)
        key = self._next_queue(candidates, session_loads, load)
        if key is None:
            return None
        group = self._waiting[key][0]
        if not self._reserve(group, others=load.total()):
            self.refused = key.session
            return None

        queue = self._waiting.pop(key)
        queue.popleft()
        if queue:
            self._waiting[key] = queue  # It now comes last.
        self._served = Counter({snapshot: self._served[snapshot] for snapshot in load})
        self._served[key.snapshot] += len(group.sequences)
        return group

    def _queues_that_may_start(self, session_loads: Counter[str], skipped: Container[str]) -> list[QueueKey]:
        """Prefill may run ahead of the batch by a quarter. Beyond that, a session may still fill its own share so."""
        slots = self._limits.max_sequences
        keys = [key for key in self._waiting if key.session not in skipped]
        if session_loads.total() <= slots + slots // 4:
            return keys
        share = slots // len(self._jobs)
        return [key for key in keys if session_loads[key.session] <= share + share // 4]

    def _next_queue(self, keys: list[QueueKey], session_loads: Counter[str], load: Counter[int]) -> QueueKey | None:
        """The one whose session, and then whose snapshot, has the fewest sequences under way. `load` is by snapshot.

        Of two sessions with equally many, the one with fewer jobs goes first.
        If that would be one snapshot too many, those in use may each start a whole batch, and must then make way.
        """

        def under_way(key: QueueKey) -> tuple[int, int, int]:
            return session_loads[key.session], self._jobs[key.session], load[key.snapshot]

        first = min(keys, key=under_way)
        in_use = {*load, first.snapshot} - {BASE}
        if len(in_use) <= self._limits.snapshots:
            return first
        batch = self._limits.max_sequences
        allowed = [key for key in keys if key.snapshot in load and self._served[key.snapshot] < batch]
        return min(allowed, key=under_way, default=None)

    def _reserve(self, group: SequenceGroup, others: int) -> bool:
        """Start a group if the cache has room for it. `others` is the number of sequences under way."""
        job = group.job
        reusable = group.tokens
        if job.next_scored < len(job.request.prompt):
            # A position can be scored only if the one before it is computed.
            reusable = group.tokens[: job.next_scored - 1]
        prefix = self._cache.match_prefix(job.snapshot.handle, reusable, job.request.images)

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
        queue = self._waiting.setdefault(QueueKey(group.job.session, group.job.snapshot.handle), deque())
        if first:
            queue.appendleft(group)
        else:
            queue.append(group)

    def _release(self, group: SequenceGroup) -> None:
        self._cache.release(self._started.pop(group))
        group.cached = 0
