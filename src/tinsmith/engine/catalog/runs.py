"""The records of training runs. What changes with every step is kept in memory, and written now and then."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from tinsmith.engine.catalog.history import History
from tinsmith.store.database import Database, Page
from tinsmith.store.errors import StoreError
from tinsmith.store.records import Run, now
from tinsmith.store.runs import RunInfo, RunProgress, RunTable


@dataclass(eq=False)
class Activity:
    """The changing part of a live run's record."""

    run_id: str
    history: History = field(default_factory=History)
    last_request: datetime = field(default_factory=now)
    corrupted: bool = False


class Runs:
    """The catalog of training runs. Reading one first writes what has changed, so readers see every step."""

    def __init__(self, db: Database) -> None:
        self._table = RunTable(db)
        self.changed: set[Activity] = set()

    async def create(self, run: Run) -> Activity:
        await self._table.put(run)
        return Activity(run.id)

    async def activity(self, run_id: str) -> Activity:
        """A run starts out as not corrupted, because each start of the server tries its recovery again."""
        stored = await self._table.progress(run_id)
        return Activity(run_id, History.from_json(stored.history), stored.last_request)

    def mark_changed(self, activity: Activity) -> None:
        """Have the next `flush` write it."""
        self.changed.add(activity)

    async def flush(self) -> None:
        changed = self.changed
        if not changed:
            return
        self.changed = set()
        progress = [RunProgress(run.run_id, run.history.to_json(), run.last_request, run.corrupted) for run in changed]
        try:
            await self._table.update(progress)
        except StoreError:
            self.changed |= changed
            raise

    async def get(self, owner: str, run_id: str) -> RunInfo:
        await self.flush()
        return await self._table.get(owner, run_id)

    async def page(self, owner: str, limit: int, offset: int, project_id: str | None = None) -> Page[RunInfo]:
        await self.flush()
        return await self._table.page(owner, limit, offset, project_id)

    async def history(self, owner: str, run_id: str) -> list[dict[str, Any]]:
        """Points with `step`, `time`, `tokens`, `loss`, `grad_norm` and `learning_rate`."""
        await self.flush()
        return History.from_json(await self._table.history(owner, run_id)).points
