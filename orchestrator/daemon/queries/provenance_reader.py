"""Reads the provenance of jobs from their result files, and caches it."""

import asyncio
import contextlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.diagnosis.quoting import mask_log_text
from orchestrator.model.codec import FORMAT
from orchestrator.model.frontier import JobFacts
from orchestrator.model.job import JobPoint
from orchestrator.model.masking import mask_to_builtins
lazy from orchestrator.report.runs import flatten_provenance

_MAX_CACHED_JOBS = 4096
_MAX_CONCURRENT_READS = 16
_MAX_FILE_BYTES = 512 << 20
_TAIL_BYTES = 256 << 10
# The last key of a result file of the load generator, indented by one space.
_PROVENANCE_KEY = b'\n "provenance": '


class _ProvenanceFile(msgspec.Struct):
    provenance: Any = None


class ProvenanceReader:
    def __init__(self) -> None:
        self._cache: dict[tuple[object, ...], JobFacts] = {}
        # The jobs of a sweep share most of their values.
        self._mask_text = lru_cache(maxsize=1 << 16)(mask_log_text)

    async def read_facts(self, jobs: Sequence[TrackedJob]) -> dict[str, JobFacts]:
        """Return the facts by job id. They are empty for a job whose files are missing."""
        facts: list[JobFacts] = []
        for batch in batched(jobs, _MAX_CONCURRENT_READS, strict=False):
            facts += await asyncio.gather(*map(self._read_job_facts, batch))
        return {job.id: job_facts for job, job_facts in zip(jobs, facts, strict=True)}

    async def _read_job_facts(self, job: TrackedJob) -> JobFacts:
        record = job.record
        key = (job.id, record.next_attempt, len(record.points), record.points and record.points[-1].ended_at)
        if cached := self._cache.get(key):
            return cached
        provenance, damaged_points = await _read_provenance(job)
        # The current format is masked when it is written. Earlier ones recognised fewer secrets.
        if provenance and provenance.get("format") != FORMAT:
            provenance = mask_to_builtins(provenance, await job.files.get_partial_redactor())
        facts = JobFacts(
            facts={name: self._mask_text(value) for name, value in flatten_provenance(provenance).items()},
            damaged_points=damaged_points,
        )
        if provenance and not damaged_points:
            if len(self._cache) >= _MAX_CACHED_JOBS:
                del self._cache[next(iter(self._cache))]
            self._cache[key] = facts
        return facts


async def _read_provenance(job: TrackedJob) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return the provenance, and the points whose result files are not valid JSON.

    Every result file has the full provenance and can reach a gigabyte, so the smallest is read first.
    """
    damaged_points: list[str] = []
    for point in sorted(job.record.points, key=lambda point: (not point.attempt, point.concurrency or 0)):
        is_damaged = False
        for path in _list_point_files(job, point):
            try:
                if "job" in (provenance := await _read_provenance_key(job, path)):
                    return provenance, tuple(damaged_points)
            except msgspec.DecodeError, UnicodeDecodeError:
                # A command's result need not be strict JSON, so its verdict file decides.
                is_damaged = True
        damaged_points += [point.point] * is_damaged
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        if job.record.attempts:
            return await _read_provenance_key(job, job.last_attempt_directory.spec_file), tuple(damaged_points)
    return {}, tuple(damaged_points)


def _list_point_files(job: TrackedJob, point: JobPoint) -> list[Path]:
    """Return the paths of the point's result file and of its verdict file. Either may be missing."""
    if point.path and point.file:
        return [Path(point.path), Path(point.path.removesuffix(point.file), f"points/{point.point}.json")]
    return [job.directory.get_attempt(point.attempt).logs_directory / f"points/{point.point}.json"]


async def _read_provenance_key(job: TrackedJob, path: Path) -> dict[str, Any]:
    """Return the top-level `provenance` of a JSON file, or {} if the file or the key is missing."""
    try:
        data = await job.host.read_file(path, limit=_TAIL_BYTES)
        if len(data) == _TAIL_BYTES and (entry := await job.host.stat_path(path)):
            tail = await job.host.read_file(path, offset=max(0, entry.size - _TAIL_BYTES), limit=_TAIL_BYTES)
            index = tail.rfind(_PROVENANCE_KEY)
            data = b"{" + tail[index:] if index >= 0 else await job.host.read_file(path, limit=_MAX_FILE_BYTES)
    except OSError:
        return {}
    provenance = msgspec.json.decode(data, type=_ProvenanceFile).provenance
    return provenance if isinstance(provenance, dict) else {}
