"""Lists and reads a job's logs and results. Secrets are masked, and no read leaves the log directories."""

import asyncio
import codecs
import contextlib
from pathlib import Path

from orchestrator.daemon.queries.log_lines import LineIndex
from orchestrator.daemon.queries.open_log import MAX_JSON_BYTES, OpenLog
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_record import AttemptRecord
from orchestrator.model.attempt import AttemptStatus
from orchestrator.model.codec import FormatError
from orchestrator.model.errors import NotFoundError, UsageError
from orchestrator.model.job import LogChunk, LogFile
from orchestrator.model.layout import AttemptDirectory
from orchestrator.model.masking import mask_json_bytes
from orchestrator.model.stored_paths import decode_attempt_status

MAX_READ_BYTES = 4 << 20
_MAX_FILE_COUNT = 5000
_MAX_PATH_LENGTH = 4096
_EARLIER_DIRECTORY = "earlier"


async def read_last_report(job: TrackedJob, attempt: AttemptRecord | None = None) -> AttemptStatus | None:
    if not job.record.attempts:
        return None
    attempt = attempt or job.record.attempts[-1]
    if job.report and attempt.number == job.last_attempt.number:
        return job.report
    with contextlib.suppress(FileNotFoundError, FormatError):
        directory = job.directory.get_attempt(attempt.number)
        return decode_attempt_status(await job.host.read_file(directory.status_file), directory)
    return None


async def read_result(job: TrackedJob, name: str) -> bytes:
    point = next((point for point in job.record.points if point.point == name), None)
    if point is None or point.file is None or point.path is None:
        raise NotFoundError(f"job {job.id} has no result file for a point {name!r}")
    # An inherited point's file is in the directory of an earlier job.
    logs, path = Path(point.path.removesuffix(point.file)), Path(point.path)
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        if (await job.host.resolve_path(path)).is_relative_to(await job.host.resolve_path(logs)):
            data = await job.host.read_file(path, limit=MAX_JSON_BYTES)
            return await asyncio.to_thread(mask_json_bytes, data, await job.files.get_redactor())
    raise NotFoundError(f"the result file of point {name!r} is gone", where=point.path)


class AttemptLogReader:
    """Reads one attempt's logs. An attached attempt's include its deployment's, in the owner job's directory."""

    def __init__(self, job: TrackedJob, number: int | None) -> None:
        attempts = [attempt for attempt in job.record.attempts if number in (None, attempt.number)]
        if not attempts:
            problem = "has not started yet, so it has no logs" if number is None else f"has no attempt {number}"
            raise NotFoundError(f"job {job.id} {problem}")
        self._job = job
        self._host = job.host
        self._attempt = attempts[-1]
        self._directory = job.directory.get_attempt(self._attempt.number)
        self._supervisor_log = AttemptDirectory(Path(self._attempt.allocation)).supervisor_log

    async def list_files(self) -> list[LogFile]:
        steps = await self._get_step_logs()
        step_by_path = {path: step for step, path in steps.items()}
        files: dict[str, LogFile] = {}

        def add_file(name: str, path: Path, size: int, modified_at: float) -> None:
            number, step = self._attempt.number, step_by_path.get(path)
            file = LogFile(name=name, attempt=number, step=step, path=str(path), size=size, modified_at=modified_at)
            files.setdefault(name, file)

        pending, visited = (
            [
                ("", self._directory.logs_directory),
                (f"{_EARLIER_DIRECTORY}/", self._directory.path / _EARLIER_DIRECTORY),
            ],
            set[Path](),
        )
        while pending and len(files) + len(visited) < _MAX_FILE_COUNT:
            prefix, directory = pending.pop(0)
            real_path = await self._host.resolve_path(directory)
            if real_path in visited or not await self._is_allowed(real_path):
                continue
            visited.add(real_path)
            with contextlib.suppress(FileNotFoundError, PermissionError):
                for entry in await self._host.list_dir(directory):
                    if entry.is_dir:
                        pending.append((f"{prefix}{entry.name}/", directory / entry.name))
                    elif not entry.name.startswith("."):
                        add_file(prefix + entry.name, directory / entry.name, entry.size, entry.modified_at)
        for path in (*steps.values(), self._supervisor_log):
            if path.name not in files and (found := await self._host.stat_path(path)):
                add_file(path.name, path, found.size, found.modified_at)
        return sorted(files.values(), key=lambda file: file.name)

    async def read_chunk(self, name: str, *, offset: int, limit: int, line: int | None) -> LogChunk:
        if not 0 < limit <= MAX_READ_BYTES:
            raise UsageError(f"limit must be between 1 and {MAX_READ_BYTES} bytes, got {limit}")
        log = await self.open_log(name)
        size = log.size
        if line is not None:
            line_offset = await LineIndex().find_offset(log, line)
            offset = size if line_offset is None else line_offset
        # An `offset` beyond the end means that the log was rotated, so reading restarts at 0.
        offset = max(0, size + offset) if offset < 0 else offset if offset <= size else 0
        # Read at least one UTF-8 character.
        end = min(size, offset + max(limit, 4))
        data = await log.read_masked(offset, end)
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        text = decoder.decode(data, final=log.has_ended and end == size)
        next_offset = offset + len(data) - len(decoder.getstate()[0])
        return LogChunk(
            name=name,
            attempt=log.attempt,
            offset=offset,
            next_offset=next_offset,
            size=size,
            text=text,
            complete=log.has_ended and next_offset >= size,
        )

    async def open_log(self, name: str) -> OpenLog:
        """`name` is a file name or a step name. Raises NotFoundError."""
        has_ended = self._attempt.outcome is not None
        path, size = await self._find_file(name)
        return OpenLog(
            host=self._host,
            path=path,
            size=size,
            redactor=await self._job.files.get_redactor(),
            attempt=self._attempt.number,
            has_ended=has_ended,
        )

    async def _get_step_logs(self) -> dict[str, Path]:
        report = await read_last_report(self._job, self._attempt)
        return {step.name: Path(step.log) for step in report.steps} if report else {}

    async def _find_file(self, name: str) -> tuple[Path, int]:
        steps, directory = await self._get_step_logs(), self._directory
        paths_by_name = {path.name: path for path in (*steps.values(), self._supervisor_log)}
        paths_by_name |= {"supervisor": self._supervisor_log, **steps}
        requested_path = (
            directory.path / name if name.startswith(f"{_EARLIER_DIRECTORY}/") else directory.logs_directory / name
        )
        for path in filter(None, (paths_by_name.get(name), requested_path if len(name) < _MAX_PATH_LENGTH else None)):
            with contextlib.suppress(OSError):
                real_path = await self._host.resolve_path(path)
                entry = await self._host.stat_path(real_path) if await self._is_allowed(real_path) else None
                if entry and not entry.is_dir:
                    return real_path, entry.size
        hint = f"Its steps are: {', '.join(steps)}." if steps and name not in paths_by_name else ""
        if name in paths_by_name and await self._has_written(paths_by_name[name]):
            hint = "It was removed. `slurmserve gc` removes the serving logs of old jobs, and keeps their results."
        raise NotFoundError(f"attempt {self._attempt.number} of job {self._job.id} has no log {name!r}", hint=hint)

    async def _has_written(self, path: Path) -> bool:
        """Whether the attempt has ended, and had started the process that logs to `path`."""
        report = await read_last_report(self._job, self._attempt)
        if not (report and self._attempt.outcome):
            return False
        return path == self._supervisor_log or any(step.started_at and Path(step.log) == path for step in report.steps)

    async def _is_allowed(self, real_path: Path) -> bool:
        """`real_path` must be resolved, since a step can create a link to any path in the logs directory."""
        own_paths = (self._directory.logs_directory, self._directory.path / _EARLIER_DIRECTORY, self._supervisor_log)
        for allowed_path in (*own_paths, *{path.parent for path in (await self._get_step_logs()).values()}):
            if real_path.is_relative_to(await self._host.resolve_path(allowed_path)):
                return True
        return False
