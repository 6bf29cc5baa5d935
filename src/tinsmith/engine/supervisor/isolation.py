"""Finding the poison request: the one among many that crashes or hangs the worker whenever it runs."""

import math
from dataclasses import dataclass

from tinsmith.engine.errors import WorkerError

NARROWING = 16
"""After each further crash, a request runs beside this many times fewer calls."""
POISON_MESSAGE = (
    "This request crashed or hung the worker, also when run by itself, and was dropped; see the server's log."
)


@dataclass(eq=False)
class CrashRecord:
    """The worker's deaths while one request was under way, and what follows from them.

    One death may be chance. After each further one, the request is rerun beside fewer other calls, until it runs
    alone. If the worker dies then too, the request is poison: it fails, and is never sent again.
    """

    crashes: int = 0
    max_concurrency: float = math.inf
    """The most calls that may be under way together with it, itself included."""
    strikes: float = 0.0
    """The deaths that it alone can have caused. One that may have come from outside counts as a fraction."""
    message: str = POISON_MESSAGE
    """What its client is told if it is poison."""

    @property
    def is_poison(self) -> bool:
        return self.strikes >= 1

    def raise_if_poison(self) -> None:
        if self.is_poison:
            raise WorkerError(self.message)

    def note_crash(self, company: int, evidence: float) -> None:
        """`company` is the number of calls that were under way, and `evidence` what this death counts as a strike."""
        if self.max_concurrency == 1:
            self.strikes += evidence
        if self.crashes:
            self.max_concurrency = max(1, company // NARROWING)
        self.crashes += 1
