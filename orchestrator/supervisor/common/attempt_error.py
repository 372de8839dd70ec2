"""The exception that ends an attempt, and the conversion of other exceptions to causes."""

import errno
import time

from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.records import replace
from orchestrator.supervisor.common.logger import get_logger

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


class AttemptError(Exception):
    """Carries the first failure that was observed. Diagnosis looks for its root cause afterwards."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.cause)
        self.cause = cause if cause.time else replace(cause, time=time.time())


def convert_to_cause(error: BaseException) -> Cause:
    """Convert any exception to a cause, so that even a bug in the supervisor ends in a teardown and an outcome."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, AttemptError):
        return error.cause
    if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
        message = f"The job's files cannot be written: {error.strerror}."
        cause = Cause(code=CauseCode.DISK_FULL, cause=message, advice="Free some space, then retry the job.")
    elif isinstance(error, OSError) and error.errno in (errno.ESTALE, errno.EIO):
        message = f"The filesystem has failed at {error.filename or 'a file of the job'}: {error.strerror}."
        advice = "If it happens again, ask the site's operators to investigate."
        cause = Cause(code=CauseCode.STORAGE, cause=message, advice=advice, retry="same-nodes", family="transient")
    elif isinstance(error, SlurmserveError):
        message = f"{error.where}: {error.what}" if error.where else error.what
        cause = Cause(code=error.code, cause=message, advice=error.hint, family="configuration")
    else:
        get_logger().error("the supervisor has failed", exc_info=error)
        message = f"The supervisor has failed: {type(error).__name__}: {error}"
        cause = Cause(code=CauseCode.INTERNAL, cause=message, advice="Please report it, with supervisor.log.")
    return replace(cause, time=time.time())
