"""The store's one error."""

import contextlib
from collections.abc import Iterator

from tinsmith.errors import UserError


class StoreError(UserError):
    """A disk, the database or the checkpoint store failed. What was stored before is intact."""


@contextlib.contextmanager
def storing(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn failures of the given kinds, and those of the disk, into a sentence that begins with `what`."""
    failures: tuple[type[Exception], ...] = (OSError, *kinds)
    try:
        yield
    except UserError:
        raise
    except failures as error:
        reason = getattr(error, "strerror", None) or str(getattr(error, "orig", error))
        raise StoreError(f"{what}: {reason.strip().partition(chr(10))[0].rstrip('.')}.") from error
