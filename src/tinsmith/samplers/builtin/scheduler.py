"""Continuous batching over a `Runner`. No clock is read: the same calls give the same batches on every rank."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from tinsmith.errors import NotFoundError, UserError
from tinsmith.protocol.sampling import Completion, SampleJob, SampleProgress, TokenScores
from tinsmith.samplers.base import Event
from tinsmith.samplers.builtin.admission import Admission, SequenceGroup
from tinsmith.samplers.builtin.cache import SequenceCache
from tinsmith.samplers.builtin.compiling import CompileQueue, Least
from tinsmith.samplers.builtin.hybrid_cache import HybridCache
from tinsmith.samplers.builtin.jobs import Job, Snapshot, StopReason
from tinsmith.samplers.builtin.runner import BASE, DecodeBatch, DecodeOutput, Runner, SteerableRunner, VisionRunner
from tinsmith.samplers.builtin.running import RunningBatch
from tinsmith.samplers.builtin.steering import logit_edits
from tinsmith.samplers.builtin.stops import Vocabulary
from tinsmith.weights.parameters import ModelSpec

NOT_FINITE = "These weights give logits that are not finite (NaN or infinity); sample from an earlier checkpoint."


@dataclass(frozen=True)
class InFlightStep:
    """A decode step that has been launched, and whose tokens have not been read yet."""

    slots: np.ndarray
    admission_ids: np.ndarray
    """Those of the slots at the launch. If one has changed since, its sequence has ended, and its row is ignored."""
    wait: Callable[[], DecodeOutput]


class Scheduler:
    """The built-in `Sampler`: it decides what each step computes, and a `Runner` computes it.

    A job's sequences pass through `Admission`, which queues and prefills them, into the `RunningBatch`, where each
    step draws a token for them. A sequence is preempted, and queued again, when the `SequenceCache` is full or
    another session lacks its share. `folder` holds the base model's tokenizer. Where several ranks run the
    scheduler together, they agree through `least`.
    """

    def __init__(self, runner: Runner, folder: Path, least: Least = lambda own: own) -> None:
        self.limits = runner.limits
        self._runner = runner
        self._vocabulary = Vocabulary(folder)
        self._handles = itertools.count(BASE + 1)
        self._snapshots: dict[str | None, Snapshot] = {None: Snapshot(BASE, BASE)}
        self._cache = HybridCache(runner) if self.limits.states else SequenceCache(runner)
        self._running = RunningBatch(self.limits, self._cache)
        self._admission = Admission(runner, self._cache, self._running)
        self._compiling = CompileQueue(folder, least)
        self._jobs: dict[int, Job] = {}
        self._events: list[Event] = []
        self._in_flight: InFlightStep | None = None
        self._last_base = BASE
        """The weights that the last decode step ran on."""
        self._preemptions = 0

    def publish(self, snapshot: str, spec: ModelSpec, tensors: Iterable[tuple[str, Any]]) -> None:
        handle = next(self._handles)
        base = self._runner.publish(handle, spec, tensors)
        self.drop(snapshot)
        self._snapshots[snapshot] = Snapshot(handle, base)

    def drop(self, snapshot: str) -> None:
        dropped = self._snapshots.pop(snapshot, None)
        if dropped is not None:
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
        if job.steering and not isinstance(self._runner, SteerableRunner):
            raise UserError(f"This backend cannot honour {' or '.join(job.steering.options)}.")
        if job.images:
            if not isinstance(self._runner, VisionRunner):
                raise UserError("This backend takes no images.")
            self._runner.prepare_images(job.images)

    def submit(self, job_id: int, job: SampleJob) -> None:
        self.check(job)
        snapshot = self._snapshots[job.snapshot]
        self._jobs[job_id] = Job(job_id, job, snapshot, self._vocabulary)
        snapshot.jobs += 1
        if job.steering and job.steering.grammar:
            self._compiling.add(self._jobs[job_id], job.steering.grammar)
        else:
            self._admission.open(self._jobs[job_id])

    def cancel(self, job_id: int) -> None:
        self._events = [event for event in self._events if event[0] != job_id]
        if job_id in self._jobs:
            self._abort(self._jobs[job_id])

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._events)

    def step(self) -> list[Event]:
        """Run one batch of prefill, if any is due, and one decode step."""
        self._open_compiled_jobs()
        for job, scores in self._admission.prefill():
            if np.isfinite(scores.logprobs).all():
                job.add_scores(scores)
            else:
                self._fail(job)
        if self._admission.is_shared:
            self._share_cache()
        self._admission.admit()
        if self._admission.is_shared:
            self._share_slots()

        # The new step is launched before the previous one is read, so that the device does not wait for the host.
        launched = self._launch_decode()
        self._read_in_flight()
        self._in_flight = launched
        if not self.limits.overlap:
            self._read_in_flight()

        events = self._events
        self._events = []
        return events

    def sleep(self) -> None:
        self._read_in_flight()
        while self._admission.requeue_newest():
            pass
        for slot in reversed(list(self._running.sequences)):
            self._preempt(slot)
        self._cache.forget()
        self._runner.sleep()

    def gauges(self) -> dict[str, float]:
        return {
            "kv_cache_used_fraction": self._cache.used_fraction,
            "sequences_running": len(self._running.sequences),
            "sequences_waiting": self._admission.waiting,
            "sequences_preempted": self._preemptions,
        }

    def _open_compiled_jobs(self) -> None:
        for job, compiled in self._compiling.take_finished(idle=len(self._compiling) == len(self._jobs)):
            self._admission.open(job)
            try:
                job.matcher = compiled.result()
            except UserError as error:
                self._fail(job, str(error))

    def _launch_decode(self) -> InFlightStep | None:
        slots = self._next_slots()
        while not self._running.make_room(slots):
            self._free_some_cache()
            slots = self._next_slots()
        if len(slots) == 0:
            return None
        self._last_base = int(self._running.base[slots[0]])
        batch = self._running.advance(slots)
        admission_ids = self._running.admission_ids[batch.slots]
        if self._running.steered[batch.slots].any():
            return InFlightStep(batch.slots, admission_ids, self._launch_steered(batch, admission_ids))
        return InFlightStep(batch.slots, admission_ids, self._runner.decode(batch))

    def _launch_steered(self, batch: DecodeBatch, admission_ids: np.ndarray) -> Callable[[], DecodeOutput]:
        """A steered draw depends on the token before it. That is read while the device computes this step's logits."""
        running = self._running
        finish_launch = cast(SteerableRunner, self._runner).decode_steered(batch)
        self._read_in_flight()
        goes_on = running.admission_ids[batch.slots] == admission_ids
        rows = np.flatnonzero(goes_on & running.steered[batch.slots]).tolist()
        sequences = {row: running.sequences[batch.slots[row]] for row in rows}
        wait = finish_launch(logit_edits({row: sequence.steering for row, sequence in sequences.items()}))
        for sequence in sequences.values():
            try:
                sequence.steering.raise_if_failed()
            except UserError as error:
                if sequence.job.id in self._jobs:
                    self._fail(sequence.job, str(error))
        return wait

    def _next_slots(self) -> np.ndarray:
        """The slots of the next step. A step runs on one set of base weights, and those take turns."""
        slots = self._running.unfinished()
        if len(slots) == 0:
            return slots
        bases = self._running.base[slots]
        later_bases = bases[bases > self._last_base]
        next_base = later_bases.min() if len(later_bases) else bases.min()
        return self._running.with_few_grammars(slots[bases == next_base])

    def _share_cache(self) -> None:
        """If a session's next group found no room, take that from a session with far more sequences."""
        admission = self._admission
        while admission.refused is not None and self._running.sequences:
            [(largest, slots)] = self._running.by_session.most_common(1)
            if not _far_more(slots, admission.session_loads()[admission.refused]):
                return
            self._free_cache_of(largest)
            admission.start_refused()

    def _share_slots(self) -> None:
        """Hand slots from the session that has the most to those with ready groups, until that evens out nothing."""
        running = self._running
        while running.sequences:
            [(largest, slots)] = running.by_session.most_common(1)
            if not any(self._may_preempt(group, slots) for group in self._admission.ready_groups()):
                return
            if self._in_flight is not None:
                self._read_in_flight()
            else:
                self._preempt(running.newest_slot(largest))
            self._admission.admit()

    def _may_preempt(self, group: SequenceGroup, most_slots: int) -> bool:
        own_slots = self._running.by_session[group.job.session]
        if most_slots < own_slots + 2:
            return False
        return self._admission.can_admit(group) or _far_more(most_slots, own_slots)

    def _free_some_cache(self) -> None:
        """At the cost of the session with the most sequences under way."""
        [(largest, _)] = self._admission.session_loads().most_common(1)
        self._free_cache_of(largest)

    def _free_cache_of(self, session: str) -> None:
        """Try the cheapest way that is left."""
        if self._in_flight is not None:  # It may end some sequences, and a preempted one must have all its tokens.
            self._read_in_flight()
        elif not self._admission.requeue_newest(session):
            self._preempt(self._running.newest_slot(session))

    def _preempt(self, slot: int) -> None:
        """Send a running sequence back to the queue. What the prefix cache loses of it is computed again."""
        sequence = self._running.remove(slot)
        self._admission.add([sequence], first=True)
        self._preemptions += 1

    def _read_in_flight(self) -> None:
        """Wait for the step in flight, if there is one. Record its tokens, and finish the sequences that they end."""
        step = self._in_flight
        if step is None:
            return
        self._in_flight = None
        running = self._running
        output = step.wait()

        for row in np.flatnonzero(~np.isfinite(output.logprobs)):
            slot = step.slots[row]
            if running.admission_ids[slot] == step.admission_ids[row]:
                self._fail(running.sequences[slot].job)

        rows = np.flatnonzero(running.admission_ids[step.slots] == step.admission_ids)
        slots = step.slots[rows]
        stopped, at_limit = running.record(slots, output.tokens[rows], output.logprobs[rows])

        # Only these few rows cost any Python.
        notable = stopped | at_limit | running.watched[slots]
        columns = slots[notable].tolist(), rows[notable].tolist(), at_limit[notable].tolist()
        for slot, row, is_at_limit in zip(*columns, strict=True):
            self._process_token(slot, output, row, is_at_limit)

    def _process_token(self, slot: int, output: DecodeOutput, row: int, at_limit: bool) -> None:
        """Check one row's token for stops, keep its top-k, stream it, and finish its sequence if it ends here."""
        sequence = self._running.sequences[slot]
        job = sequence.job
        own_row = slice(row, row + 1)

        if job.request.steering:
            sequence.steering.add(int(output.tokens[row]))

        reason: StopReason | None = None
        if sequence.stops_at(int(output.tokens[row])):
            reason = "stop"
        elif at_limit:
            reason = "length"

        top_k = None
        width = job.request.top_k_logprobs
        if width and output.top_k is not None:
            top_k = TokenScores(output.top_k.ids[own_row, :width].copy(), output.top_k.logprobs[own_row, :width].copy())
            sequence.top_k.append(top_k)

        if job.request.stream:
            new_token = Completion(output.tokens[own_row], output.logprobs[own_row], reason, top_k)
            self._events.append((job.id, SampleProgress(sequence.index, new_token)))

        if reason is not None:
            may_be_trained_on = job.request.snapshot is not None
            routes = self._running.routes(slot) if self.limits.routes and may_be_trained_on else None
            result = job.complete(self._running.remove(slot), reason, routes)
            if result is not None:
                self._events.append((job.id, result))
                self._close(job)

    def _fail(self, job: Job, message: str = NOT_FINITE) -> None:
        self._events.append((job.id, UserError(message)))
        self._abort(job)

    def _abort(self, job: Job) -> None:
        self._admission.remove(job)
        for slot, sequence in list(self._running.sequences.items()):
            if sequence.job is job:
                self._running.remove(slot)
        self._close(job)

    def _close(self, job: Job) -> None:
        del self._jobs[job.id]
        if not self._compiling.remove(job):
            self._admission.close(job)
        job.snapshot.jobs -= 1
        self._free_if_unused(job.snapshot)

    def _free_if_unused(self, snapshot: Snapshot) -> None:
        if snapshot.dropped and not snapshot.jobs:
            self._cache.forget(snapshot.handle)
            self._runner.drop(snapshot.handle)


def _far_more(sequences: int, than: int) -> bool:
    """Pages that change hands must be computed again, so sessions that are nearly even take none from each other."""
    return sequences >= 2 * (than + 1)
