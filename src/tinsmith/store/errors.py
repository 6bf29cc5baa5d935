"""The store's errors."""

import contextlib
from collections.abc import Iterator

from tinsmith.errors import UserError


class StoreError(UserError):
    """A disk, the database or the checkpoint store failed. What was stored before is intact."""


class DamagedError(StoreError):
    """A SQLite file is corrupt, or has lost commits. The message names the file and the cause."""


class UnknownFormatError(UserError, ValueError):
    """Something stored is undamaged, but has a version or a name that this Tinsmith does not know."""


def newer_format(what: str, reason: str) -> UnknownFormatError:
    return UnknownFormatError(
        f"{what} cannot be read: {reason}. A newer Tinsmith has probably written it; run that one. Nothing was changed."
    )


@contextlib.contextmanager
def storing(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn failures of the given kinds, and those of the disk, into a sentence that begins with `what`."""
    failures: tuple[type[Exception], ...] = (OSError, *kinds)
    try:
        yield
    except UserError:
        raise
    except failures as error:
        cause = getattr(error, "orig", error)  # SQLAlchemy wraps the driver's error in a long one of its own.
        reason = getattr(error, "strerror", None) or str(cause)
        first_line = reason.strip().partition("\n")[0]
        raise StoreError(f"{what}: {first_line.rstrip('.')}.") from error
