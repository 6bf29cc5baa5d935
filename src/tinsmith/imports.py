"""Importing large libraries without the garbage collector, which would walk their objects again and again."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """What this block makes lasts as long as the process, so no collection walks it, in the block or after it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
