"""Judges a submission's canary as its points finish, and releases or holds the other points."""

import asyncio
from collections.abc import Sequence

from msgspec import Struct

from orchestrator.daemon.lifecycle.job_coordinator import JobCoordinator
from orchestrator.daemon.queries.provenance_reader import ProvenanceReader
from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_record import JobRecord
from orchestrator.daemon.storage.job_store import IO_ERRORS
from orchestrator.model.canary import CanaryStatus
from orchestrator.model.codec import FORMAT, FormatError, decode_json, encode_json
from orchestrator.model.job import INACTIVE_STATES, JobPoint
from orchestrator.model.records import replace
from orchestrator.report.runs import BenchmarkRun
lazy from orchestrator.report.canary import find_regressions
lazy from orchestrator.report.sources.normalization import normalize_run

_BASELINE_FILE = "baseline.json"


class _StoredBaseline(Struct, kw_only=True):
    format: int = FORMAT
    runs: Sequence[BenchmarkRun]


async def write_baseline(job: TrackedJob, runs: Sequence[BenchmarkRun]) -> None:
    """Keep a copy with the job, since the baseline may be deleted before the job runs."""
    await job.host.write_file(job.directory.path / _BASELINE_FILE, encode_json(_StoredBaseline(runs=runs)), mode=0o600)


class CanaryGate:
    def __init__(self, registry: JobRegistry, coordinator: JobCoordinator) -> None:
        self._registry = registry
        self._coordinator = coordinator
        self._lock = asyncio.Lock()

    async def review_canary(self, member: TrackedJob) -> None:
        """Decide the canary of `member`, a job of its submission, as soon as the results so far allow it."""
        async with self._lock:
            canary = member.record.canary
            if canary is None or canary.verdict != "running":
                return
            results = [await self._judge_job(job_id, canary) for job_id in canary.points]
            findings = tuple(finding for result in results for finding in result or ())
            if findings or None not in results:
                # A cancelled job needs the verdict too, or it would wait for one after a retry.
                members = self._registry.select_jobs([member.id, *member.record.sweeps])
                loaded = [*members, *map(self._registry.get_job, canary.points)]
                jobs = [job for job in dict.fromkeys(loaded) if job and job.record.canary == canary]
                self.apply_status(jobs, replace(canary, verdict="failed" if findings else "passed", findings=findings))

    def apply_status(self, jobs: Sequence[TrackedJob], canary: CanaryStatus) -> None:
        """Record `canary` with `jobs`. If it has failed, hold those that have other points to run."""
        reason = f"the canary failed: {'; '.join(canary.findings)}. `slurmserve retry` releases it."
        for job in jobs:
            job.record_canary(canary)
            record = job.record
            if canary.verdict != "failed" or record.stop_request or record.state in INACTIVE_STATES:
                continue
            if record.state == "queued":
                self._coordinator.finish_job(job, "held", reason)
            elif len({point.planned_name for point in record.points}) < record.planned_points:
                job.request_hold(reason)

    async def _judge_job(self, job_id: str, canary: CanaryStatus) -> list[str] | None:
        """Return the job's findings, or None while it has none and may still get some."""
        if not (job := self._registry.get_job(job_id)):
            return [f"job {job_id} no longer exists"]
        record, names = job.record, canary.points[job_id]
        points = tuple(point for point in record.kept_points if _is_canary_result(point, names))
        is_complete = {point.planned_name for point in points} >= set(names)
        findings = []
        if points:
            try:
                stored = decode_json(await job.host.read_file(job.directory.path / _BASELINE_FILE), _StoredBaseline)
            except (*IO_ERRORS, FormatError) as error:
                return [f"{record.name}: its copy of the baseline cannot be read ({error})"]
            facts = (await ProvenanceReader().read_facts([job]))[job_id].facts
            run = normalize_run(BenchmarkRun(id=job_id, name=record.name, points=points, facts=facts))
            findings = await asyncio.to_thread(
                find_regressions, stored.runs, run, canary.max_regression, is_complete=is_complete
            )
        if findings or is_complete:
            return findings
        if record.state not in INACTIVE_STATES:
            return [
                f"{record.name}: {point.point} is invalid: {'; '.join(point.reasons).rstrip('.')}"
                for point in _list_final_invalid_points(record)
                if point.planned_name in names
            ] or None
        problem = record.cause.cause.rstrip(".") if record.cause else f"the job is {record.state}"
        return [f"{record.name} has no valid result: {problem}"]


def _is_canary_result(point: JobPoint, names: Sequence[str]) -> bool:
    """The trials of a search belong to it, and are named after it and their concurrency."""
    return point.planned_name in names or (not point.required and point.point.rpartition("-c")[0] in names)


def _list_final_invalid_points(record: JobRecord) -> list[JobPoint]:
    """Return the invalid points that the open attempt does not repeat, since it has run a later point."""
    points = [point for point in record.points if record.open_attempt and point.attempt == record.open_attempt.number]
    last_started_at = max((point.started_at or 0.0 for point in points), default=0.0)
    return [point for point in points if point.verdict == "invalid" and point.ended_at <= last_started_at]
