"""Errors with a message, a location and a hint. The API and the CLI render the same fields."""


class SlurmserveError(Exception):
    """A failure that a user can act on. It is shown without a traceback."""

    code = "error"

    def __init__(self, what: str, *, where: str = "", hint: str = "") -> None:
        super().__init__(what)
        self.what = what
        self.where = where
        self.hint = hint

    def __str__(self) -> str:
        text = f"{self.where}: {self.what}" if self.where else self.what
        return f"{text}\n  {self.hint}" if self.hint else text


class UsageError(SlurmserveError):
    """The request is invalid. The CLI exits with status 2."""

    code = "usage"


class NotFoundError(SlurmserveError):
    code = "not_found"


class ConflictError(SlurmserveError):
    """The request is well formed, but the present state does not allow it."""

    code = "conflict"
