"""Resolves the targets of `report` and `compare` to runs."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from orchestrator.model.codec import FormatError
from orchestrator.model.errors import NotFoundError
from orchestrator.model.policy import JobPolicy
from orchestrator.report.runs import BenchmarkRun
from orchestrator.report.sources.directories import find_result_directories
from orchestrator.report.sources.files import load_result_directory
from orchestrator.report.sources.jobs import JobResultSource, load_job, load_job_directory
from orchestrator.report.sources.normalization import mask_run, normalize_run


def load_runs(
    targets: Sequence[str],
    policy: JobPolicy,
    *,
    connect: Callable[[], JobResultSource],
    mask_text: Callable[[str], str],
    price: float | None = None,
) -> list[BenchmarkRun]:
    """Return the distinct runs of `targets`, each of which is a directory, a result file, a job or a sweep.

    `policy` validates results that have no verdict. `connect` is called only for a job or a sweep.
    `mask_text` removes secrets from facts, reasons and notes. `price` overrides the recorded price per GPU-hour.
    Raises NotFoundError for an unknown target.
    """
    runs: dict[tuple[str, int], BenchmarkRun] = {}
    # Masking searches the environment on each call, and the runs of a sweep share most of their facts.
    cached_mask = cache(mask_text)
    for target in targets:
        if os.path.exists(target):
            target_runs = list(load_path(Path(target), policy))
        elif os.sep in target or not target:
            raise NotFoundError("no such directory", where=target, hint="Pass a result directory or a job id.")
        else:
            client = connect()
            jobs, facts = client.select([target]), client.read_facts([target])
            target_runs = [load_job(job, facts[job.job]) for job in jobs]
        # One directory can hold several runs, and two targets can name the same directory.
        run_counts: Counter[str] = Counter()
        for run in target_runs:
            run_counts[path := os.path.realpath(run.id)] += 1
            runs.setdefault((path, run_counts[path]), mask_run(normalize_run(run, price=price), cached_mask))
    return list(runs.values())


def iterate_run_warnings(runs: Sequence[BenchmarkRun]) -> Iterator[str]:
    """Yield a warning for each incomplete or empty run, and for each damaged result file."""
    for run in runs:
        if run.remark or (not run.points and len(runs) > 1):
            yield f"{run.id}: {run.remark or 'It has no results.'}"
        for point in run.points:
            yield from (f"{run.id}: {reason}" for reason in point.reasons if " is damaged: " in reason)


def load_path(path: Path, policy: JobPolicy) -> Iterator[BenchmarkRun]:
    directories = find_result_directories(path)
    for directory in directories:
        if directory.has_attempts:
            yield from _load_job_or_files(directory.path, policy)
        else:
            is_expected = directory.is_job or bool(directory.errors) or len(directories) == 1
            yield from (run for run in load_result_directory(directory, policy) if run.points or is_expected)


def _load_job_or_files(path: Path, policy: JobPolicy) -> list[BenchmarkRun]:
    """Load a job directory from its records, or from its result files if the records are unreadable."""
    errors = []
    try:
        return [load_job_directory(path)]
    except FileNotFoundError:
        pass
    except (OSError, FormatError) as error:
        errors.append(f"Only its result files are shown, as its records cannot be read: {error}")
    directory = find_result_directories(path, detect_jobs=False)[0]
    directory.errors += errors
    return load_result_directory(directory, policy)
