"""The errors whose message is meant for a person, and is shown without a traceback."""


class UserError(Exception):
    """The caller asked for something that cannot be done. The message says what to change."""


class NotFoundError(UserError):
    """The thing does not exist, or is not the caller's to see."""
