"""`submit --wait --output`: streams the sweep logs of managed jobs, and copies each into `apply`'s layout."""

import contextlib
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from orchestrator.cli.outage import OutageHandler
from orchestrator.cli.srtctl.interruption import DeferredSignal
from orchestrator.cli.srtctl.outputs import RecipeFile, write_outputs
from orchestrator.client.client import Client
from orchestrator.model.job import INACTIVE_STATES, AttemptView, JobView, Submitted

_POLL_TIMEOUT_S = 0.5


class SweepLogStream:
    """Prints what the attempts of one job append to their sweep logs, and the daemon's reasons between them."""

    def __init__(self, prefix: str, *, to_stderr: bool) -> None:
        self._prefix = prefix
        self._to_stderr = to_stderr
        self._offsets: dict[Path, int] = {}
        self._state = ("", "")

    def print_changes(self, job: JobView) -> None:
        for path in _list_sweep_logs(job):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as log:
                log.seek(self._offsets.get(path, 0))
                data = log.read()
                if job.state not in INACTIVE_STATES:
                    data = data[: data.rfind(b"\n") + 1]
                self._offsets[path] = self._offsets.get(path, 0) + len(data)
                lines = (self._prefix.encode() + line for line in data.splitlines(keepends=True))
                click.echo(b"".join(lines), nl=False, err=self._to_stderr)
        if job.state in ("queued", "preparing", "pending") and self._state != (job.state, job.reason):
            click.echo(f"{self._prefix}{job.state} {job.reason}".rstrip(), err=True)
        self._state = (job.state, job.reason)


def match_recipes(submitted: Submitted, recipes: Sequence[RecipeFile]) -> dict[str, RecipeFile]:
    """Return each job's recipe, by job id. A job that `--resume` has kept may come from another file or variant."""
    by_key = {(each.variant.path, each.variant.variant): each for each in recipes}
    matches = {job.job: by_key[job.recipe, job.variant] for job in submitted.jobs}
    used_keys = {(each.recipe, each.variant) for each in submitted.refused}
    used_keys |= {(job.recipe, job.variant) for job in submitted.jobs}
    unused = [recipe for key, recipe in by_key.items() if key not in used_keys]
    # Kept jobs are in the order of their variants.
    for job in submitted.skipped:
        matches[job.job] = next((each for each in unused if each.variant.recipe.name == job.name), unused[0])
        unused.remove(matches[job.job])
    return matches


def run_launcher_jobs(
    client: Client,
    jobs: Sequence[JobView],
    recipes: Mapping[str, RecipeFile],
    parent: Path,
    interruption: DeferredSignal,
    *,
    as_json: bool,
) -> list[tuple[JobView, Path | None]]:
    """Return each job once it has ended, with its output directory if it ran. A signal cancels the jobs."""
    active = {job.job: job for job in jobs}
    streams = {name: SweepLogStream(f"{name}: " if len(jobs) > 1 else "", to_stderr=as_json) for name in active}
    outages = OutageHandler(lambda line: click.echo(line, err=True))
    ended: list[tuple[JobView, Path | None]] = []
    is_cancelled = False
    while active:
        for job in list(active.values()):
            streams[job.job].print_changes(job)
            if job.state in INACTIVE_STATES:
                del active[job.job]
                ended.append((job, _copy_to_layout(client, job, recipes[job.job], parent)))
        with outages:
            if interruption.signal_number and active and not is_cancelled:
                client.cancel(list(active))
                is_cancelled = True
            if first := next(iter(active.values()), None):
                client.job(first.job, after=first.revision, wait_s=_POLL_TIMEOUT_S)
                active = {name: client.job(name) for name in active}
    return ended


def _list_sweep_logs(job: JobView) -> list[Path]:
    return [Path(each.logs, f"sweep_{each.slurm_job_id}.log") for each in job.attempts if each.slurm_job_id]


def _copy_to_layout(client: Client, job: JobView, recipe_file: RecipeFile, parent: Path) -> Path | None:
    started = [attempt for attempt in job.attempts if attempt.slurm_job_id and Path(attempt.logs).is_dir()]
    if not started:
        return None
    slurm_job_id = str(started[-1].slurm_job_id)
    directory = _create_output_directory(parent, slurm_job_id, job.job)
    logs_directory = directory / "logs"
    logs_directory.mkdir(mode=0o700, exist_ok=True)
    for source in _list_result_directories(job, started):
        # `copytree` overwrites an existing file, but not an existing link.
        for link in filter(Path.is_symlink, source.rglob("*")):
            (logs_directory / link.relative_to(source)).unlink(missing_ok=True)
        ignore = shutil.ignore_patterns("sweep_*.log")
        shutil.copytree(source, logs_directory, symlinks=True, ignore=ignore, dirs_exist_ok=True)
    logs_directory.chmod(0o700)
    with (logs_directory / f"sweep_{slurm_job_id}.log").open("wb") as merged_log:
        for path in filter(Path.exists, _list_sweep_logs(job)):
            merged_log.write(path.read_bytes())
    write_outputs(directory, job, client.plan(job.job), recipe_file, slurm_job_id=slurm_job_id)
    return directory


def _create_output_directory(parent: Path, slurm_job_id: str, job_id: str) -> Path:
    """Jobs that ran in turn in one allocation have the same Slurm id, so each later one gets a suffix."""
    directory = parent / slurm_job_id
    # `--resume` may have copied this job before, and the user may have added files since.
    with contextlib.suppress(OSError, ValueError, KeyError):
        if json.loads((directory / f"{slurm_job_id}.json").read_bytes())["slurmserve_job"] == job_id:
            return directory
    try:
        directory.mkdir(parents=True)
    except FileExistsError:
        directory = parent / f"{slurm_job_id}-{job_id}"
        directory.mkdir(exist_ok=True)
    return directory


def _list_result_directories(job: JobView, started: Sequence[AttemptView]) -> list[Path]:
    """Return the logs of the attempts that hold the job's results, oldest first. A failed attempt's are left out.

    The results that `--resume` has copied are in the logs of an earlier job.
    """
    inherited = (
        Path(point.path.removesuffix(point.file))
        for point in job.points
        if point.attempt == 0 and point.path and point.file
    )
    numbers = {started[-1].number, *(point.attempt for point in job.points if point.verdict != "invalid")}
    own = (Path(attempt.logs) for attempt in started if attempt.number in numbers)
    return list(dict.fromkeys(directory.resolve() for directory in (*inherited, *own)))
