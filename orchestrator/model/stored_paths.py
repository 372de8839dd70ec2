"""Paths in stored files are relative to the job directory, so that it can be moved or copied.

In memory and in the API they are absolute. A path outside the jobs root, such as a log in srtctl's layout, is
stored as it is.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from orchestrator.model.attempt import AttemptStatus
from orchestrator.model.cause import Cause
from orchestrator.model.codec import decode_json, encode_json
from orchestrator.model.layout import JOB_ID_PATTERN, AttemptDirectory
from orchestrator.model.records import replace

_ATTEMPT_PATH = r"attempts/\d+(?:/.*)?"
_ABSOLUTE_PATH = re.compile(rf"(?P<root>.*?)/(?P<job>{JOB_ID_PATTERN.pattern})/(?P<rest>{_ATTEMPT_PATH})", re.DOTALL)
_RELATIVE_PATH = re.compile(rf"(?:\.\./{JOB_ID_PATTERN.pattern}/)?{_ATTEMPT_PATH}", re.DOTALL)

type PathConverter = Callable[[str], str]


def make_relative(path: str, *, job_id: str, root: Path | None) -> str:
    """Convert a path below an attempt of `job_id`, or of another job in `root`. None accepts any root."""
    match = _ABSOLUTE_PATH.fullmatch(path)
    if match and match["job"] == job_id:
        return match["rest"]
    if match and (root is None or Path(match["root"] or "/") == root):
        return f"../{match['job']}/{match['rest']}"
    return path


def make_absolute(path: str, *, job_directory: Path) -> str:
    """The inverse of `make_relative`. Any other relative path, such as a recipe's, is left alone."""
    return os.path.normpath(job_directory / path) if _RELATIVE_PATH.fullmatch(path) else path


def convert_cause(cause: Cause | None, convert: PathConverter) -> Cause | None:
    if cause is None:
        return None
    effects, candidates = (
        tuple(replace(quote, file=convert(quote.file)) for quote in quotes)
        for quotes in (cause.effects, cause.candidates)
    )
    return replace(cause, file=cause.file and convert(cause.file), effects=effects, candidates=candidates)


def encode_attempt_status(status: AttemptStatus, attempt: AttemptDirectory) -> bytes:
    return encode_json(_make_status_relative(status, attempt))


def decode_attempt_status(data: bytes, attempt: AttemptDirectory) -> AttemptStatus:
    """Parse a status file or raise FormatError. `format` keeps its stored value, which identifies the supervisor's
    release."""
    status = decode_json(data, AttemptStatus, where=str(attempt.status_file))
    if status.format == 1:
        status = _make_status_relative(status, attempt)
    return _convert_status(status, partial(make_absolute, job_directory=attempt.job_directory.path))


def _make_status_relative(status: AttemptStatus, attempt: AttemptDirectory) -> AttemptStatus:
    # Jobs that share an allocation always share a jobs root.
    return _convert_status(status, partial(make_relative, job_id=attempt.job_directory.path.name, root=None))


def _convert_status(status: AttemptStatus, convert: PathConverter) -> AttemptStatus:
    return replace(
        status,
        steps=tuple(replace(step, log=convert(step.log)) for step in status.steps),
        outcome=status.outcome and replace(status.outcome, cause=convert_cause(status.outcome.cause, convert)),
    )
