"""Recording a run's steps, so that a crash neither loses one nor counts one twice."""

import asyncio
import logging
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from tinsmith.engine.catalog.runs import Activity, Runs, StepRecord
from tinsmith.engine.outcomes import Failure, Scored
from tinsmith.engine.requests import Forward
from tinsmith.engine.training import figures
from tinsmith.engine.training.figures import Sums
from tinsmith.protocol.sampling import SampleResult
from tinsmith.store.errors import StoreError
from tinsmith.store.journal import Damaged, Journal

log = logging.getLogger(__name__)
STEP = "step"
"""The kind of the journal entry that holds a `StepRecord` until the database has it."""
OPEN_STEP = "open_step"
"""The kind of the entry that holds a model's `OpenStep`."""
CUSTOM = "custom"
"""Stands for the name of a loss that the client computes."""
FORWARDS_KEPT = 256


@dataclass
class OpenStep:
    """What a model's next step will be recorded with, as gathered so far."""

    seq: int = 0
    """The last request that it includes."""
    sums: Sums = field(default_factory=dict)
    loss_fn: str | None = None
    forwards: dict[str, str] = field(default_factory=dict)
    """For each forward-only `cross_entropy` request, the fingerprints of its datums and of their weights."""


class Recorder:
    """Gathers the figures of one model's passes and samples, and adds them to its run with each optimiser step.

    Whatever a replay would not give again goes into the journal, ahead of the mark that its request has finished. So
    after a crash, a request either has been recorded, and its replay is passed over, or is recorded as it runs again.
    """

    def __init__(self, activity: Activity, runs: Runs, journal: Journal, open_step: OpenStep | None = None) -> None:
        self.activity = activity
        self._runs = runs
        self._journal = journal
        self._open = OpenStep(activity.history.seq)
        if open_step and open_step.seq > activity.history.seq:
            self._open = open_step
        self._began = time.time()
        """When the step under way began."""
        if activity.last_step:
            self._began = activity.last_step.timestamp()
        self._samples = 0
        """Under way."""
        self._sampling_since = 0.0

    def has_recorded(self, seq: int) -> bool:
        return seq <= self._open.seq

    def add(self, sums: Mapping[str, float]) -> None:
        totals = self._open.sums
        for name, value in sums.items():
            totals[name] = totals.get(name, 0.0) + value

    def record_pass(self, seq: int, request: Forward, outcome: Scored | Failure, sums: Sums) -> None:
        if self.has_recorded(seq):
            return
        self.add(sums)
        if request.backward:
            loss = outcome.metrics["loss:sum"] if isinstance(outcome, Scored) else math.nan
            self.add({"loss": loss, "tokens": len(request.examples.tokens)})
            if self._is_stand_in(request):
                self._open.loss_fn = CUSTOM
            elif self._open.loss_fn != CUSTOM:
                self._open.loss_fn = request.examples.loss
        elif request.examples.loss == "cross_entropy":
            self._remember_forward(request)
        self._open.seq = seq
        replay_repeats_all = request.backward and "time/sampling" not in self._open.sums
        if not replay_repeats_all:
            self.keep_open_step()

    def keep_open_step(self) -> None:
        """Write it to the journal. A recovery checkpoint needs this, as the passes before one are never replayed."""
        as_of_now = replace(self._open, sums=dict(self._open.sums), forwards=dict(self._open.forwards))
        self._journal.write_later({(self.activity.run_id, OPEN_STEP): as_of_now})

    def _remember_forward(self, request: Forward) -> None:
        forwards = self._open.forwards
        datums, weights = _fingerprints(request)
        forwards[datums] = weights
        if len(forwards) > FORWARDS_KEPT:
            del forwards[next(iter(forwards))]

    def _is_stand_in(self, request: Forward) -> bool:
        """Whether its loss is the SDK's linear stand-in for a loss that the client computes.

        `forward_backward_custom` sends its datums twice under `cross_entropy`, and does not mark them: first forward
        only, and then with the gradient of the custom loss as their weights.
        """
        if request.examples.loss != "cross_entropy" or not self._open.forwards:
            return False
        datums, weights = _fingerprints(request)
        return self._open.forwards.get(datums, weights) != weights

    def watch_sample(self, task: asyncio.Task[SampleResult], has_replies: bool) -> None:
        """Count a sample of the model's weights toward the step in which it ends."""
        self._count_sampling_time()
        self._samples += 1

        def ended(_: object) -> None:
            self._count_sampling_time()
            self._samples -= 1
            if has_replies and not task.cancelled() and not task.exception():
                self.add(figures.sample_sums(task.result()))

        task.add_done_callback(ended)

    def _count_sampling_time(self) -> None:
        """Samples run side by side, so what counts is the time during which there is any."""
        moment = time.monotonic()
        if self._samples:
            self.add({"time/sampling": moment - self._sampling_since})
        self._sampling_since = moment

    def record_step(self, seq: int, grad_norm: float, learning_rate: float, seconds: float) -> None:
        """`seconds` is the time that the optimiser took."""
        if self.has_recorded(seq):
            return
        self._count_sampling_time()
        self.add({"time/optimizer": seconds})
        ended = time.time()
        sums = self._open.sums
        loss_fn = self._open.loss_fn
        worked_out = figures.step_figures(sums, max(0.0, ended - self._began), custom_loss=loss_fn == CUSTOM)
        record = StepRecord(
            seq=seq,
            step=self.activity.step + 1,
            time=ended,
            total_tokens=self.activity.tokens + int(sums.get("tokens", 0)),
            loss_fn=loss_fn,
            loss_sum=sums.get("loss", 0.0),
            figures=worked_out | {"grad_norm": grad_norm, "learning_rate": learning_rate},
        )
        self._open = OpenStep(seq)
        self._began = ended
        # An open step that is left in the journal is older than this one, and so is ignored.
        self._journal.write_later({(f"{self.activity.run_id}:{seq}", STEP): record})
        _add_step(self._runs, self._journal, self.activity, record)

    async def record_load(self, seq: int, owner: str, path: str) -> None:
        """A load drops the gradients so far. Before the first step, it makes this run go on from the checkpoint's."""
        if not self.has_recorded(seq):
            self._open = OpenStep(seq)
        if self.activity.history.steps:
            return
        try:
            await self._runs.resume(self.activity, owner, path)
        except StoreError as error:
            log.warning("%s counts its steps from 0, and not from those of %s. %s", self.activity.run_id, path, error)

    def close(self) -> None:
        """The model has been unloaded, so its open step will never be taken."""
        self._journal.write_later({(self.activity.run_id, OPEN_STEP): None})


def _fingerprints(request: Forward) -> tuple[str, str]:
    examples = request.examples
    return figures.fingerprint(examples.tokens, examples.targets), figures.fingerprint(examples.inputs["weights"])


def _add_step(runs: Runs, journal: Journal, activity: Activity, record: StepRecord) -> None:
    def leave_journal() -> None:
        journal.write_later({(f"{activity.run_id}:{record.seq}", STEP): None})

    runs.add_step(activity, record, leave_journal)


async def recover_recorders(
    runs: Runs, journal: Journal, session_ids: Iterable[str], model_ids: Iterable[str]
) -> dict[str, Recorder]:
    """Give runs the steps that only the journal has, even if their models are gone. Returns the models' recorders."""
    sessions = list(session_ids)
    activities = {model_id: await runs.activity(model_id) for model_id in model_ids}
    models = list(activities)
    for name, record in (await journal.read(sessions, STEP)).items():
        if isinstance(record, Damaged):  # It leaves a gap in the curves. Every other step knows its own number.
            continue
        run_id = name.rpartition(":")[0]
        if run_id not in activities:
            activities[run_id] = await runs.activity(run_id)
        _add_step(runs, journal, activities[run_id], record)
    stored = await journal.read(sessions, OPEN_STEP)
    open_steps = {name: entry for name, entry in stored.items() if not isinstance(entry, Damaged)}
    return {name: Recorder(activities[name], runs, journal, open_steps.get(name)) for name in models}
