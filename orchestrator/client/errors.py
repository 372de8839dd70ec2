"""Converts API errors to the exception types that the daemon raised."""

from orchestrator.host.base import HostUnreachableError
from orchestrator.model.errors import ConflictError, NotFoundError, SlurmserveError, UsageError
from orchestrator.model.job import Refusal
from orchestrator.model.rest import Problem


class DaemonUnreachableError(SlurmserveError):
    code = "daemon_unreachable"


class RefusedError(SlurmserveError):
    """Every variant of a submission was refused."""

    code = "refused"
    refused: tuple[Refusal, ...] = ()


_ERROR_TYPES = {
    error_type.code: error_type
    for error_type in (
        UsageError,
        NotFoundError,
        ConflictError,
        RefusedError,
        DaemonUnreachableError,
        HostUnreachableError,
    )
}


def create_error(problem: Problem) -> SlurmserveError:
    error = _ERROR_TYPES.get(problem.code, SlurmserveError)(problem.what, where=problem.where, hint=problem.hint)
    error.code = problem.code
    if isinstance(error, RefusedError):
        error.refused = problem.refused
    return error
