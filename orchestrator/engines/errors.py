"""The errors for a recipe that loads but cannot be planned."""

from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.model.errors import SlurmserveError


class PlanError(SlurmserveError):
    """`at` is the recipe key that causes the error. The planner resolves it to a file and a line."""

    code = "plan"

    def __init__(self, what: str, *, at: tuple[str | int, ...], hint: str) -> None:
        super().__init__(what, hint=hint)
        self.at = at


class ErrorCollector:
    """Holds the errors of a recipe's independent parts, so that planning continues and they are reported together."""

    def __init__(self) -> None:
        self.errors: list[PlanError] = []

    def add_error(self, error: PlanError) -> None:
        if not any((other.at, other.what) == (error.at, error.what) for other in self.errors):
            self.errors.append(error)

    @contextmanager
    def collect_error(self) -> Iterator[None]:
        """Add a PlanError that the block raises, and continue after the block."""
        try:
            yield
        except PlanError as error:
            self.add_error(error)
