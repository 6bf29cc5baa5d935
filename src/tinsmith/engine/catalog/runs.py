"""The records of training runs. What changes with every step is kept in memory, and written now and then."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import numpy as np

from tinsmith.engine.catalog.history import History
from tinsmith.store.curves import Point
from tinsmith.store.database import Database, Page
from tinsmith.store.errors import StoreError
from tinsmith.store.records import Run, now
from tinsmith.store.rollouts import RolloutsOfStep
from tinsmith.store.run_overviews import CheckpointListing, Family, RunOverview
from tinsmith.store.runs import RunInfo, RunProgress, RunTable


@dataclass(frozen=True)
class StepRecord:
    """All that is kept of one optimiser step."""

    seq: int
    step: int
    time: float
    total_tokens: int
    loss_fn: str | None
    loss_sum: float
    """For the `History`, even where it is the stand-in for a custom loss."""
    figures: dict[str, float]


@dataclass(eq=False)
class Activity:
    """The changing part of a live run's record. `records.Run` explains the fields."""

    run_id: str
    history: History = field(default_factory=History)
    last_request: datetime = field(default_factory=now)
    corrupted: bool = False
    step: int = 0
    tokens: int = 0
    last_step: datetime | None = None
    loss_fn: str | None = None
    failure: str | None = None
    unstored: list[tuple[StepRecord, Callable[[], None]]] = field(default_factory=list)
    """The steps that the database lacks, each with what to call once it has them."""

    def progress(self) -> RunProgress:
        return RunProgress(
            id=self.run_id,
            history=self.history.to_json(),
            last_request=self.last_request,
            corrupted=self.corrupted,
            step=self.step,
            tokens=self.tokens,
            last_step=self.last_step,
            loss_fn=self.loss_fn,
            failure=self.failure,
        )

    def unstored_points(self) -> dict[str, list[Point]]:
        curves = defaultdict(list)
        for record, _ in self.unstored:
            for name, value in record.figures.items():
                curves[name].append((record.step, record.time, record.total_tokens, value))
        return curves


class Runs:
    """The catalog of training runs. Reading one first writes what has changed, so readers see every step."""

    def __init__(self, db: Database) -> None:
        self._table = RunTable(db)
        self._writing = asyncio.Lock()
        """Held while progress is on its way between memory and the database."""
        self.changed: set[Activity] = set()

    async def create(self, run: Run) -> Activity:
        await self._table.put(run)
        return Activity(run.id)

    async def activity(self, run_id: str) -> Activity:
        """A run starts out as not corrupted, because each start of the server tries its recovery again."""
        stored = await self._table.progress(run_id)
        return Activity(
            run_id,
            History.from_json(stored.history),
            stored.last_request,
            step=stored.step,
            tokens=stored.tokens,
            last_step=stored.last_step,
            loss_fn=stored.loss_fn,
            failure=stored.failure,
        )

    def mark_changed(self, activity: Activity) -> None:
        """Have the next `flush` write it."""
        self.changed.add(activity)

    def add_step(self, activity: Activity, record: StepRecord, on_stored: Callable[[], None]) -> None:
        """`on_stored` is called once the database has the step. One that it has already is not added again."""
        if record.seq <= activity.history.seq:
            on_stored()
            return
        figures = record.figures
        tokens = int(figures.get("step_tokens", 0))
        activity.history.add(
            record.seq, record.loss_sum, tokens, figures["grad_norm"], figures["learning_rate"], record.time
        )
        activity.step = record.step
        activity.tokens = record.total_tokens
        activity.last_step = datetime.fromtimestamp(record.time, UTC)
        activity.loss_fn = record.loss_fn or activity.loss_fn
        activity.unstored.append((record, on_stored))
        self.mark_changed(activity)

    async def resume(self, activity: Activity, owner: str, path: str) -> None:
        """Have a run that has taken no step go on from a checkpoint's step, under the name of the checkpoint's run."""
        async with self._writing:
            await self._write_changes()  # The parent's last steps may be among them.
            start = await self._table.resume(owner, activity.run_id, path)
            if start:
                activity.step, activity.tokens = start

    async def flush(self) -> None:
        async with self._writing:
            await self._write_changes()

    async def _write_changes(self) -> None:
        changed = self.changed
        if not changed:
            return
        self.changed = set()
        counts = {run: len(run.unstored) for run in changed}
        points = {run.run_id: run.unstored_points() for run in changed if run.unstored}
        try:
            await self._table.update([run.progress() for run in changed], points)
        except (StoreError, asyncio.CancelledError):
            self.changed |= changed
            raise
        for run, count in counts.items():
            for _, on_stored in run.unstored[:count]:
                on_stored()
            del run.unstored[:count]

    async def _catch_up(self) -> None:
        """On a full disk, readers get what the database has. Housekeeping tries again, and logs the failure."""
        with contextlib.suppress(StoreError):
            await self.flush()

    async def get(self, owner: str, run_id: str) -> RunInfo:
        await self._catch_up()
        return await self._table.get(owner, run_id)

    async def page(self, owner: str, limit: int, offset: int, project_id: str | None = None) -> Page[RunInfo]:
        await self._catch_up()
        return await self._table.page(owner, limit, offset, project_id)

    async def history(self, owner: str, run_id: str) -> list[dict[str, Any]]:
        """Points with `step`, `time`, `tokens`, `loss`, `grad_norm` and `learning_rate`."""
        await self._catch_up()
        return History.from_json(await self._table.history(owner, run_id)).points

    async def overviews(self, owner: str) -> list[RunOverview]:
        """All the owner's runs, the newest first."""
        await self._catch_up()
        return await self._table.overviews(owner)

    async def family(self, owner: str, run_id: str) -> Family:
        await self._catch_up()
        return await self._table.family(owner, run_id)

    async def curve(self, owner: str, run_id: str, name: str) -> tuple[datetime, np.ndarray]:
        """When the run was created, and every point of one of its curves."""
        await self._catch_up()
        return await self._table.curve(owner, run_id, name)

    async def rollouts(self, owner: str, run_id: str, step: int | None) -> RolloutsOfStep:
        return await self._table.rollouts(owner, run_id, step)

    async def checkpoints(
        self, owner: str, run_id: str | None, words: Sequence[str], until: datetime | None, limit: int, offset: int
    ) -> CheckpointListing:
        return await self._table.checkpoints(owner, run_id, words, until, limit, offset)

    async def edit(
        self, owner: str, run_id: str, *, name: str | None, tags: Sequence[str] | None, hidden: bool | None
    ) -> None:
        await self._table.edit(owner, run_id, name, tags, hidden)

    async def log(
        self, owner: str, run_id: str, step: int | None, metrics: Mapping[str, float | None], rollouts: Sequence[str]
    ) -> int:
        """Add a script's own metrics, and rollouts as JSON. Returns their step: by default, the run's latest."""
        await self.flush()
        return await self._table.log(owner, run_id, step, metrics, rollouts)
