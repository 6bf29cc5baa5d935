"""The engine's errors, beyond `UserError` and `NotFoundError`."""

from tinsmith.errors import NotFoundError, UserError


class GoneError(NotFoundError):
    """The caller's session or result existed, and does so no longer."""


class BusyError(UserError):
    """Nothing was done, and the same request will be accepted later."""


class WorkerError(Exception):
    """The worker could not do something, through no fault of the caller's."""
