"""Continuous batching over a `Runner`. No clock is read: the same calls give the same batches on every rank."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tinsmith.errors import NotFoundError, UserError
from tinsmith.protocol.sampling import Completion, SampleJob, SampleProgress, TokenScores
from tinsmith.samplers.base import Event
from tinsmith.samplers.builtin.admission import Admission
from tinsmith.samplers.builtin.jobs import Job, Snapshot, StopReason
from tinsmith.samplers.builtin.pages import PagePool
from tinsmith.samplers.builtin.runner import BASE, DecodeOutput, Runner
from tinsmith.samplers.builtin.running import RunningBatch
from tinsmith.samplers.builtin.stops import Vocabulary
from tinsmith.weights.parameters import ModelSpec

NOT_FINITE = "These weights give logits that are not finite (NaN or infinity); sample from an earlier checkpoint."


@dataclass(frozen=True)
class InFlightStep:
    """A decode step that has been launched and not read. The tickets tell whether a seat has changed hands since."""

    seats: np.ndarray
    tickets: np.ndarray
    wait: Callable[[], DecodeOutput]


class Scheduler:
    """A `Sampler`. `folder` holds the base model's tokenizer."""

    def __init__(self, runner: Runner, folder: Path) -> None:
        self.limits = runner.limits
        self._runner = runner
        self._vocabulary = Vocabulary(folder)
        self._handles = itertools.count(BASE + 1)
        self._snapshots: dict[str | None, Snapshot] = {None: Snapshot(BASE, BASE)}
        self._pool = PagePool(self.limits.pages, self.limits.page_size)
        self._seats = RunningBatch(self.limits, self._pool)
        self._admission = Admission(runner, self._pool, self._seats)
        self._jobs: dict[int, Job] = {}
        self._events: list[Event] = []
        self._flight: InFlightStep | None = None
        self._last_base = BASE
        self._preemptions = 0

    def publish(self, snapshot: str, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> None:
        handle = next(self._handles)
        base = self._runner.publish(handle, spec, tensors)
        self.drop(snapshot)
        self._snapshots[snapshot] = Snapshot(handle, base)

    def drop(self, snapshot: str) -> None:
        if dropped := self._snapshots.pop(snapshot, None):
            dropped.dropped = True
            self._free_if_unused(dropped)

    def check(self, job: SampleJob) -> None:
        """Raise what `submit` would."""
        if job.snapshot not in self._snapshots:
            raise NotFoundError(f"The sampler holds no snapshot {job.snapshot}.")
        if len(job.prompt) + job.max_tokens > self.limits.max_tokens:
            raise UserError(
                f"A prompt of {len(job.prompt)} tokens plus max_tokens {job.max_tokens} exceeds the "
                f"{self.limits.max_tokens} tokens that the sampler can hold; shorten either."
            )
        if "" in job.stop_strings:
            raise UserError("A stop string must not be empty.")
        if job.stop_strings:
            self._vocabulary.text([])  # Refuses the job if there is no tokenizer.

    def submit(self, job_id: int, job: SampleJob) -> None:
        self.check(job)
        snapshot = self._snapshots[job.snapshot]
        self._jobs[job_id] = Job(job_id, job, snapshot, self._vocabulary)
        snapshot.jobs += 1
        self._admission.add(self._jobs[job_id].make_samples())

    def cancel(self, job_id: int) -> None:
        self._events = [event for event in self._events if event[0] != job_id]
        if job_id in self._jobs:
            self._abort(self._jobs[job_id])

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._events)

    def step(self) -> list[Event]:
        for job, scores in self._admission.prefill():
            if not np.isfinite(scores.logprobs).all():
                self._fail(job)
            else:
                job.add_scores(scores)
        self._admission.seat()
        launched = self._launch()
        self._land()
        self._flight = launched
        if not self.limits.overlap:
            self._land()
        events, self._events = self._events, []
        return events

    def sleep(self) -> None:
        self._land()
        while self._admission.give_back_pages():
            pass
        while self._seats.samples:
            self._preempt()
        self._pool.forget()
        self._runner.sleep()

    def gauges(self) -> dict[str, float]:
        return {
            "kv_cache_used_fraction": 1 - self._pool.available / self._pool.count,
            "sequences_running": len(self._seats.samples),
            "sequences_waiting": self._admission.waiting,
            "sequences_preempted": self._preemptions,
        }

    def _launch(self) -> InFlightStep | None:
        while True:
            seats = self._next_seats()
            growing = self._seats.out_of_room(seats)
            if len(growing) <= self._pool.available:
                break
            if self._flight:  # It may end some sequences, and a preempted one must have all its tokens.
                self._land()
            elif not self._admission.give_back_pages():
                self._preempt()
        if not len(seats):
            return None
        self._seats.extend(growing)
        self._last_base = int(self._seats.base[seats[0]])
        batch = self._seats.advance(seats)
        return InFlightStep(batch.slots, self._seats.ticket[batch.slots], self._runner.decode(batch))

    def _next_seats(self) -> np.ndarray:
        """A step runs on one set of base weights, and those take turns."""
        seats = self._seats.unfinished()
        if not len(seats):
            return seats
        bases = self._seats.base[seats]
        later = bases[bases > self._last_base]
        return seats[bases == (later if len(later) else bases).min()]

    def _preempt(self) -> None:
        """Unseat the newest sample. What the prefix cache loses of it is computed again."""
        self._admission.add([self._seats.remove(next(reversed(self._seats.samples)))], first=True)
        self._preemptions += 1

    def _land(self) -> None:
        """Read the step in flight, and end the samples that it ends."""
        flight, self._flight = self._flight, None
        if flight is None:
            return
        drawn = flight.wait()
        for row in np.flatnonzero(~np.isfinite(drawn.logprobs)):
            if self._seats.ticket[flight.seats[row]] == flight.tickets[row]:
                self._fail(self._seats.samples[flight.seats[row]].job)
        rows = np.flatnonzero(self._seats.ticket[flight.seats] == flight.tickets)
        seats = flight.seats[rows]
        stopped, full = self._seats.record(seats, drawn.tokens[rows], drawn.logprobs[rows])
        notable = stopped | full | self._seats.watched[seats]
        for seat, row, is_full in zip(*(column[notable].tolist() for column in (seats, rows, full)), strict=True):
            self._attend_to(seat, drawn, row, is_full)

    def _attend_to(self, seat: int, drawn: DecodeOutput, row: int, full: bool) -> None:
        sample = self._seats.samples[seat]
        job, cell = sample.job, slice(row, row + 1)
        reason: StopReason | None = "stop" if sample.stops_at(int(drawn.tokens[row])) else "length" if full else None
        top_k = None
        if drawn.top_k and (width := job.request.top_k_logprobs):
            top_k = TokenScores(drawn.top_k.ids[cell, :width].copy(), drawn.top_k.logprobs[cell, :width].copy())
            sample.top_k.append(top_k)
        if job.request.stream:
            piece = Completion(drawn.tokens[cell], drawn.logprobs[cell], reason, top_k)
            self._events.append((job.id, SampleProgress(sample.index, piece)))
        if reason and (result := job.complete(self._seats.remove(seat), reason)):
            self._events.append((job.id, result))
            self._close(job)

    def _fail(self, job: Job) -> None:
        self._events.append((job.id, UserError(NOT_FINITE)))
        self._abort(job)

    def _abort(self, job: Job) -> None:
        self._admission.remove(job)
        for seat in [seat for seat, sample in self._seats.samples.items() if sample.job is job]:
            self._seats.remove(seat)
        self._close(job)

    def _close(self, job: Job) -> None:
        del self._jobs[job.id]
        job.snapshot.jobs -= 1
        self._free_if_unused(job.snapshot)

    def _free_if_unused(self, snapshot: Snapshot) -> None:
        if snapshot.dropped and not snapshot.jobs:
            self._pool.forget(snapshot.handle)
            self._runner.drop(snapshot.handle)
