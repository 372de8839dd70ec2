"""Prints the logs of a job, optionally following them."""

import re
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from orchestrator.cli.outage import OutageHandler
from orchestrator.cli.output import print_json, print_stderr
from orchestrator.cli.views.text import sanitize_text
from orchestrator.client.client import Client
from orchestrator.model.errors import NotFoundError
from orchestrator.model.job import INACTIVE_STATES, JobView, LogFile

_POLL_INTERVAL_S = 0.25
_CHUNK_BYTES = 4 * 2**20
_TOP_LEVEL_LOG = re.compile(r"[^/]+\.(log|out)")


def print_logs(
    client: Client,
    job: JobView,
    step: str | None,
    *,
    attempt: int | None,
    tail: int | None,
    follow: bool,
    as_json: bool,
) -> None:
    """Print the logs of `step`, or of all steps if it is None. Raises NotFoundError if there are none."""
    printers: dict[tuple[int, str], _LogPrinter] = {}
    attempt_number = attempt or max(len(job.attempts), 1)
    outages = OutageHandler(print_stderr)
    while True:
        # Read the state before the files, so that the last iteration sees the complete logs.
        has_attempt_ended = job.state in INACTIVE_STATES or attempt_number < len(job.attempts)
        with outages if follow else nullcontext():
            files = client.logs(job.job, attempt=attempt_number) if job.attempts or attempt else []
            for file in _select_logs(files, step, job):
                printer = printers.setdefault(
                    (attempt_number, file.name), _LogPrinter(client, job.job, file, as_json, tail_lines=tail)
                )
                # `file.step` can be None in the first listing of a new log.
                printer.file = file
                printer.label = "" if step in _get_log_names(file) else f"{sanitize_text(_get_log_names(file)[0])} | "
                printer.print_up_to(file.size, is_final=has_attempt_ended or not follow)
        if outages.is_ongoing:
            continue
        tail = None
        if follow and has_attempt_ended and not attempt and attempt_number < len(job.attempts):
            attempt_number += 1
            print_stderr(f"attempt {attempt_number}:")
        elif has_attempt_ended or not follow:
            break
        else:
            time.sleep(_POLL_INTERVAL_S)
        job = client.job(job.job)
    if not printers:
        raise _create_no_logs_error(job, step, files)


def _get_log_names(file: LogFile) -> list[str]:
    return [file.step or re.sub(r"\.(log|out)$", "", file.name), file.name]


def _select_logs(files: Sequence[LogFile], step: str | None, job: JobView) -> list[LogFile]:
    if step is None:
        return [file for file in files if file.step or _TOP_LEVEL_LOG.fullmatch(file.name)]
    role_steps = {status.name for status in job.steps if status.role == step}
    return [file for file in files if step in _get_log_names(file)] or [
        file for file in files if file.step in role_steps
    ]


def _create_no_logs_error(job: JobView, step: str | None, files: Sequence[LogFile]) -> NotFoundError:
    if names := ", ".join(_get_log_names(file)[0] for file in _select_logs(files, None, job)):
        return NotFoundError(f"job {job.job} has no log for {step!r}", hint=f"Available logs: {sanitize_text(names)}")
    if job.state not in INACTIVE_STATES:
        return NotFoundError(f"job {job.job} is {job.state}, and has no logs yet", hint="Add -f to wait.")
    has_started = any(attempt.started_at for attempt in job.attempts)
    cause = "`gc` may have removed them." if has_started else "It never started."
    return NotFoundError(f"job {job.job} has no logs", hint=f"{cause} See `slurmserve status {job.job}`.")


@dataclass
class _LogPrinter:
    """Prints one log incrementally, in chunks."""

    client: Client
    job: str
    file: LogFile
    as_json: bool
    tail_lines: int | None
    """Start this many lines before the end."""
    label: str = ""
    offset: int = 0
    size: int = 0
    partial_line: str = ""

    def print_up_to(self, size: int, *, is_final: bool) -> None:
        if self.tail_lines is not None:
            self._print_text(self._read_tail(self.tail_lines, size))
            self.tail_lines = None
        if size < self.size:
            # The deployment was restarted, and a new log replaced the file.
            self.offset = 0
        self.size = size
        while self.offset < size:
            text = self._read_chunk(self.offset, _CHUNK_BYTES)
            if not text:
                break
            self._print_text(text)
        if is_final and self.partial_line:
            self._print_text("\n")

    def _read_chunk(self, offset: int, limit: int) -> str:
        file = self.file
        chunk = self.client.read_log(self.job, file.name, attempt=file.attempt, offset=offset, limit=limit)
        self.offset = chunk.next_offset
        return chunk.text

    def _read_tail(self, lines: int, size: int) -> str:
        window = 2**16
        while True:
            start = self.offset = max(size - window, 0)
            text = ""
            while self.offset < size and (chunk := self._read_chunk(self.offset, _CHUNK_BYTES)):
                text += chunk
            if start == 0 or text.count("\n") > lines:
                line_count = lines + text.endswith("\n")
                return "\n".join(text.split("\n")[-line_count:]) if lines else ""
            window *= 8

    def _print_text(self, text: str) -> None:
        if self.as_json:
            print_json({"attempt": self.file.attempt, "step": self.file.step, "name": self.file.name, "text": text})
            return
        if self.label:
            # Lines of several logs interleave, so only complete lines are printed.
            *lines, self.partial_line = (self.partial_line + text).split("\n")
            if len(self.partial_line) > _CHUNK_BYTES:
                lines.append(self.partial_line)
                self.partial_line = ""
            text = "".join(f"{self.label}{line}\n" for line in lines)
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
