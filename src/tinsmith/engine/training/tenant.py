"""What the engine knows of one model in training."""

import logging

from tinsmith.engine.catalog.runs import Activity, Runs
from tinsmith.engine.outcomes import Failure
from tinsmith.engine.supervisor.isolation import CrashRecord
from tinsmith.engine.training.request_log import RequestLog
from tinsmith.store.records import now

log = logging.getLogger(__name__)


class Tenant:
    """One client's model in training: its log, its run's record, and all else that outlasts a rebuild of the model."""

    def __init__(self, request_log: RequestLog, owner: str, activity: Activity, runs: Runs) -> None:
        self.id = request_log.id
        self.log = request_log
        self.owner = owner
        self._activity = activity
        self._runs = runs
        self.failed_replays = 0
        """Since the last pass or step that was not a replay."""
        self.restore_crashes = CrashRecord()
        """Of loading its recovery checkpoint."""
        self.checkpoint_crashes = CrashRecord()
        """Of writing a recovery checkpoint."""
        self.checkpoint_setbacks = 0
        """How often in a row writing one has been found to crash the worker."""
        self.checkpoint_seconds = 0.0
        """How long its last recovery checkpoint took."""
        if request_log.broken:
            self._mark_corrupted()

    def record_request(self) -> None:
        self._activity.last_request = now()
        self._runs.mark_changed(self._activity)

    def record_step(self, seq: int, loss: float, tokens: int, grad_norm: float, learning_rate: float) -> None:
        self._activity.history.add(seq, loss, tokens, grad_norm, learning_rate)
        self._runs.mark_changed(self._activity)

    def mark_broken(self, failure: Failure) -> None:
        """Have every further request fail, until the server's next start."""
        log.warning("%s is unusable. %s", self.id, failure.message)
        self.log.broken = failure
        self._mark_corrupted()

    def _mark_corrupted(self) -> None:
        self._activity.corrupted = True
        self._runs.mark_changed(self._activity)
