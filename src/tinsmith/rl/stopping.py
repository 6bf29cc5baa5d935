"""Ctrl-C and SIGTERM during training.

A checkpoint needs weights that are between two steps. So the first signal stops at once only what has changed no
weights, which an algorithm marks as `abandonable`. Anything else finishes first. A second signal stops everything.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_NOTICE = b"\nStopping, and saving the last finished step. A second Ctrl-C stops at once, without saving.\n"


class Stopped(KeyboardInterrupt):
    """A signal has ended the run."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number


@dataclass
class _Status:
    """There is one for the process, as there is one handler for each signal."""

    received: int | None = None
    abandonable: bool = False
    postponed: bool = False


_status = _Status()


@contextmanager
def catching_signals() -> Iterator[None]:
    """Python runs signal handlers on the main thread only, so on any other this does nothing."""
    if not _is_main_thread():
        yield
        return
    earlier = {number: signal.signal(number, _handle) for number in _SIGNALS}
    try:
        yield
    finally:
        _status.received = None
        for number, handler in earlier.items():
            signal.signal(number, handler)


def raise_if_stopped() -> None:
    if _status.received and _is_main_thread():
        raise Stopped(_status.received)


@contextmanager
def abandonable() -> Iterator[None]:
    """A signal raises `Stopped` within the block. The block must send nothing to a model that is being trained."""
    if _status.postponed or _status.abandonable or not _is_main_thread():
        yield
        return
    _status.abandonable = True
    try:
        raise_if_stopped()
        yield
    finally:
        _status.abandonable = False


@contextmanager
def postponed() -> Iterator[None]:
    """Within the block, nothing is abandoned."""
    _status.postponed = True
    try:
        yield
    finally:
        _status.postponed = False


def _handle(number: int, _: object) -> None:
    if _status.received:
        raise KeyboardInterrupt
    _status.received = number
    os.write(2, _NOTICE)  # The console may be in the middle of a write.
    if _status.abandonable:
        raise Stopped(number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
