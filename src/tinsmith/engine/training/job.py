"""A numbered training request, and the states that it passes through."""

import asyncio
from dataclasses import dataclass, field
from enum import Enum, auto

from tinsmith.engine.requests import Rejected, Request, SaveCheckpoint
from tinsmith.engine.supervisor.isolation import CrashRecord


class RequestState(Enum):
    """Where a training request is on its way from the client to its outcome."""

    RECEIVED = auto()
    """It has its number, and is being checked and written to the journal. A pass goes on while it is written."""
    BLOCKED = auto()
    """It is in its log, and an earlier number has not arrived."""
    WAITING = auto()
    """All earlier numbers have arrived, and it waits for its turn."""
    RUNNING = auto()
    """Its turn has come. If the model has to be rebuilt, it waits and runs again."""
    COMMITTING = auto()
    """A save or an unload no longer needs the worker, and is being made permanent."""
    FAILING = auto()
    """It has failed and will never run again. The client is told once the journal knows that."""
    APPLIED = auto()
    """It has finished and changed the model, so a replay repeats it."""
    DONE = auto()
    """It has finished, well or badly, without changing the model, so a replay skips it."""


TRANSITIONS: dict[RequestState, set[RequestState]] = {
    RequestState.RECEIVED: {RequestState.BLOCKED},
    RequestState.BLOCKED: {RequestState.WAITING, RequestState.FAILING},
    RequestState.WAITING: {RequestState.RUNNING, RequestState.FAILING},
    RequestState.RUNNING: {
        RequestState.WAITING,
        RequestState.COMMITTING,
        RequestState.FAILING,
        RequestState.APPLIED,
        RequestState.DONE,
    },
    RequestState.COMMITTING: {RequestState.DONE},
    RequestState.FAILING: {RequestState.DONE},
    RequestState.APPLIED: set(),
    RequestState.DONE: set(),
}
_FINISHED = (RequestState.APPLIED, RequestState.DONE)
_SETTLED = (RequestState.COMMITTING, RequestState.FAILING, *_FINISHED)


@dataclass(eq=False)
class Job:
    """One training request in its model's log, with its number and its state."""

    id: str
    seq: int
    request: Request | Rejected | None
    """Dropped in the states `FAILING` and `DONE`, to free its arrays: nothing will run it again."""
    size: int = 0
    """The bytes that it counts toward the queue limits."""
    state: RequestState = RequestState.RECEIVED
    shareable: bool = True
    """Whether other requests may be in its passes. Not after a shared pass has failed."""
    crash_record: CrashRecord = field(default_factory=CrashRecord)
    finished: asyncio.Event = field(default_factory=asyncio.Event)
    """Set in the states `APPLIED` and `DONE`."""
    recovered: bool = False
    """Whether the server's start found it in the journal."""
    ran: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once it has run to its end since the server's start, or is `DONE`."""
    written: asyncio.Event | None = None
    """For a pass that entered its log before the journal had it. Set once the journal does, and never if that fails."""

    def __post_init__(self) -> None:
        self._enter(self.state)

    def move_to(self, state: RequestState) -> None:
        """The only way to change the state."""
        if state not in TRANSITIONS[self.state]:
            raise RuntimeError(f"The request {self.id} cannot go from {self.state.name} to {state.name}.")
        self._enter(state)

    def _enter(self, state: RequestState) -> None:
        self.state = state
        if state in (RequestState.FAILING, RequestState.DONE):
            self.request = None
        if state is RequestState.DONE:
            self.ran.set()
        if state in _FINISHED:
            self.finished.set()

    @property
    def is_settled(self) -> bool:
        """Whether nothing that happens to the worker can change its outcome any more."""
        return self.state in _SETTLED

    @property
    def is_pending_save(self) -> bool:
        """Whether it may still store a named checkpoint."""
        return isinstance(self.request, SaveCheckpoint)
