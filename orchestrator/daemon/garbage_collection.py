"""Removes the serving logs of old jobs, and on request their results too."""

import contextlib
import time
from pathlib import Path

from orchestrator.daemon.history.history_recorder import HistoryRecorder
from orchestrator.daemon.queries.log_reader import read_last_report
from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_index import JobFilter
from orchestrator.daemon.storage.job_record import RECORD_FILE, SPEC_FILE
from orchestrator.host.base import Host
from orchestrator.model.job import FINAL_STATES, Collected
from orchestrator.model.plan import WORKER_ROLES

# Any other step may run a user's own command, whose output can be its result.
_SERVING_ROLES = frozenset((*WORKER_ROLES, "frontend", "nginx", "etcd", "nats", "mooncake", "stage"))
_ATTEMPT_ENTRIES = (
    *("logs", "earlier", "offers", "taken", "cancel", ".reserve", "claim.json", "quarantined"),
    *("batch.sh", "supervisor.log", "events.jsonl", "report.json", "order.json"),
)
_JOB_ENTRIES = ("events.jsonl", "inputs.json", "baseline.json", "environment.json", SPEC_FILE, RECORD_FILE)


async def collect_garbage(
    registry: JobRegistry, history: HistoryRecorder | None = None, *, older_than_s: float, results: bool, dry_run: bool
) -> Collected:
    expired_ids = registry.index.find_job_ids(
        JobFilter(states=list(FINAL_STATES), ended_before=time.time() - older_than_s)
    )
    needed_ids = _find_needed_jobs(
        registry,
        retained_ids=set(registry.index.find_job_ids(JobFilter())) - set(expired_ids)
        if results
        else set(registry.active_jobs),
    )
    collected_ids, sizes, kept_paths = list[str](), dict[Path, int](), list[Path]()
    for job_id in expired_ids:
        job = registry.get_job(job_id)
        if job is None or job_id in needed_ids or job_id in registry.active_jobs or not job.store.is_served:
            continue
        targets = _list_job_entries(job) if results else await _list_serving_logs(job)
        files = await _list_files(job.host, job.directory.path)
        target_set = set(targets)
        selected = {path: size for path, size in files.items() if not target_set.isdisjoint((path, *path.parents))}
        if results and history:
            if not await history.can_record_job(job):
                continue
            if not dry_run:
                await history.record_job(job)
        if selected:
            await job.store.damage.verify_job(job.record)
        if job_id in registry.active_jobs or job.store.damage.list_files(job_id) or not (selected or results):
            continue
        collected_ids.append(job_id)
        sizes |= selected
        if results:
            kept_paths += files.keys() - selected.keys()
        if dry_run:
            continue
        if results:
            registry.index.delete_jobs([job_id])
            registry.drop_job(job)
        for path in targets if results else selected:
            with contextlib.suppress(FileNotFoundError):
                await job.host.remove_path(path)
        if results:
            # rmdir keeps a directory that still contains a user's files.
            directories = (*_list_attempt_paths(job), job.directory.path / "attempts", job.directory.path)
            await job.host.run_command(["rmdir", *map(str, directories)])
    return Collected(
        jobs=tuple(collected_ids),
        files=len(sizes),
        freed_bytes=sum(sizes.values()),
        paths=tuple(map(str, sizes)),
        kept_paths=tuple(map(str, sorted(kept_paths))),
    )


def _find_needed_jobs(registry: JobRegistry, retained_ids: set[str]) -> set[str]:
    """Return the jobs whose directory holds the allocation or a result of a job in `retained_ids`."""
    needed_ids: set[str] = set()
    for job in filter(None, map(registry.get_job, retained_ids)):
        if (attempt := job.record.open_attempt) and attempt.owner_job:
            needed_ids.add(attempt.owner_job)
        for point in job.record.points:
            if point.attempt == 0 and point.path:
                needed_ids.update(Path(point.path).parts)
    return needed_ids


async def _list_serving_logs(job: TrackedJob) -> list[Path]:
    """Return the logs of the serving steps in the job's reports. Some may not exist."""
    paths: list[Path] = []
    # For a job from `apply`, the launch script owns the logs directory, and supervisor.log is linked into it.
    for attempt in job.record.attempts if job.record.is_managed else ():
        directory, report = job.directory.get_attempt(attempt.number), await read_last_report(job, attempt)
        steps = [step for step in (report.steps if report else ()) if step.role in _SERVING_ROLES]
        names = [Path(step.log).name for step in steps] + [f"stacks/{step.name}.txt" for step in steps]
        names += (f"{node}_agent.out" for node in attempt.nodes)
        parents = [directory.logs_directory]
        with contextlib.suppress(FileNotFoundError):
            earlier = directory.path / "earlier"
            parents += [earlier / entry.name for entry in await job.host.list_dir(earlier)]
        paths += (directory.supervisor_log, *(parent / name for parent in parents for name in names))
    result_paths = {point.path for point in job.record.points}
    return [path for path in paths if str(path) not in result_paths]


def _list_job_entries(job: TrackedJob) -> list[Path]:
    """Return the files and directories that the daemon and the supervisor create."""
    return [
        *(attempt / name for attempt in _list_attempt_paths(job) for name in _ATTEMPT_ENTRIES),
        *(job.directory.path / name for name in _JOB_ENTRIES),
    ]


def _list_attempt_paths(job: TrackedJob) -> list[Path]:
    return [job.directory.get_attempt(attempt.number).path for attempt in job.record.attempts]


async def _list_files(host: Host, directory: Path) -> dict[Path, int]:
    """Return every file below `directory`, with its size. A link to a directory counts as a file of size 0."""
    sizes: dict[Path, int] = {}
    with contextlib.suppress(FileNotFoundError):
        real_directory = await host.resolve_path(directory)
        for entry in await host.list_dir(directory):
            path = directory / entry.name
            if not entry.is_dir:
                sizes[path] = entry.size
            elif await host.resolve_path(path) == real_directory / entry.name:
                sizes |= await _list_files(host, path)
            else:
                sizes[path] = 0
    return sizes
