"""Compiling jobs' grammars in a thread, while the sampler goes on with other jobs."""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from llguidance import LLMatcher

from tinsmith.protocol.grammars import compile_grammar
from tinsmith.protocol.sampling import Grammar
from tinsmith.samplers.builtin.jobs import Job

KEPT_GRAMMARS = 16
"""An agent sends the same tools with every turn."""
IDLE_SECONDS = 0.001
"""How long a step with nothing else to do waits for a grammar, so that the worker does not spin."""
Least = Callable[[int], int]
"""The least of a number over the ranks that run one scheduler together. All of them call it at the same point."""


class CompileQueue:
    """The jobs that wait for their grammars, in the order of their arrival.

    Each rank compiles at its own pace, so a job leaves the queue only when all ranks have its grammar.
    """

    def __init__(self, folder: Path, least: Least) -> None:
        self._compile = functools.lru_cache(KEPT_GRAMMARS)(functools.partial(compile_grammar, folder))
        self._least = least
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._waiting: dict[Job, Future[LLMatcher]] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, job: Job, grammar: Grammar) -> None:
        self._waiting[job] = self._thread.submit(self._compile, grammar)

    def remove(self, job: Job) -> bool:
        """Returns whether the job was waiting here."""
        compiling = self._waiting.pop(job, None)
        if compiling is None:
            return False
        compiling.cancel()
        return True

    def take_finished(self, idle: bool) -> list[tuple[Job, Future[LLMatcher]]]:
        if not self._waiting:
            return []
        if idle:
            wait([next(iter(self._waiting.values()))], IDLE_SECONDS)
        finished_here = sum(1 for _ in itertools.takewhile(Future.done, self._waiting.values()))
        jobs = list(self._waiting)[: self._least(finished_here)]
        return [(job, self._waiting.pop(job)) for job in jobs]
