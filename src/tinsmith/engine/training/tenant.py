"""What the engine knows of one model in training."""

import logging

from tinsmith.engine.catalog.runs import Runs
from tinsmith.engine.outcomes import Failure
from tinsmith.engine.requests import Optimize
from tinsmith.engine.supervisor.isolation import CrashRecord
from tinsmith.engine.training.recorder import Recorder
from tinsmith.engine.training.request_log import RequestLog
from tinsmith.store.records import now

log = logging.getLogger(__name__)
FAILURE_CHARACTERS = 2000


class Tenant:
    """One client's model in training: its log, its run's record, and all else that outlasts a rebuild of the model."""

    def __init__(self, request_log: RequestLog, owner: str, recorder: Recorder, runs: Runs) -> None:
        self.id = request_log.id
        self.log = request_log
        self.owner = owner
        self.recorder = recorder
        self._activity = recorder.activity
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
            self._mark_corrupted(request_log.broken)

    def record_request(self) -> None:
        self._activity.last_request = now()
        self._runs.mark_changed(self._activity)

    def record_failure(self, failure: Failure) -> None:
        """A script that dies of a failed request seldom says so, and this may be all that explains its end."""
        message = failure.message[:FAILURE_CHARACTERS].replace("\0", "")
        self._activity.failure = f"At step {self._activity.step}: {message}"
        self._runs.mark_changed(self._activity)

    def step_at(self, seq: int) -> int:
        """The run's step when an unfinished request had its turn. Later steps may have been recorded since."""
        later = [job for job in self.log.jobs if seq < job.seq <= self._activity.history.seq]
        return self._activity.step - sum(isinstance(job.request, Optimize) for job in later)

    def mark_broken(self, failure: Failure) -> None:
        """Have every further request fail, until the server's next start."""
        log.warning("%s is unusable. %s", self.id, failure.message)
        self.log.broken = failure
        self._mark_corrupted(failure)

    def _mark_corrupted(self, failure: Failure) -> None:
        self._activity.corrupted = True
        self.record_failure(failure)
