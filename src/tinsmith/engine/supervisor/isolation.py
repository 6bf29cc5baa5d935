"""Finding the poison request: the one among many that crashes or hangs the worker whenever it runs."""

import math
from dataclasses import dataclass

from tinsmith.engine.errors import WorkerError

NARROWING = 16
"""After each further crash, a request runs beside this many times fewer peers."""
POISON_MESSAGE = (
    "This request crashed or hung the worker, also when run by itself, and was dropped; see the server's log."
)


@dataclass(eq=False)
class CrashRecord:
    """The worker's deaths while one request was under way, and what follows from them.

    One death may be chance. After a second, the request is a *suspect*, and after each further one it is rerun beside
    fewer of its peers. A sample's peers are the other suspect samples, and any other call's are all calls but samples.
    So long samples never hold up the rest. If the worker dies while the request runs without peers, it next runs with
    nothing else at all. If the worker dies then too, the request is poison: it fails, and is never sent again.
    """

    crashes: int = 0
    max_concurrency: float = math.inf
    """The most peers that may be under way together with it, itself included."""
    strikes: float = 0.0
    """The deaths that it alone can have caused. One that may have come from outside counts as a fraction."""
    message: str = POISON_MESSAGE
    """What its client is told if it is poison."""
    runs_alone: bool = False
    """Whether no other call at all may be under way together with it."""

    @property
    def is_poison(self) -> bool:
        return self.strikes >= 1

    def raise_if_poison(self) -> None:
        if self.is_poison:
            raise WorkerError(self.message)

    def note_crash(self, company: int, evidence: float, peers: int | None = None) -> None:
        """`company` counts the calls that were under way, and `peers` those of them that are its peers or itself.

        `evidence` is what this death counts as a strike.
        """
        if peers is None:
            peers = company
        if self.max_concurrency == 1 and peers == 1:
            self.runs_alone = True
            if company == 1:
                self.strikes += evidence
        if self.crashes:
            self.max_concurrency = max(1, peers // NARROWING)
        self.crashes += 1
