"""Keeps a job's files in srtctl's layout apart from those of an earlier job with the same Slurm id."""

import contextlib
import shutil
import uuid
from pathlib import Path

_OWNER_FILE = ".slurmserve-job"


def claim_output_directory(directory: Path, job_id: str) -> None:
    """Create `directory` for `job_id`. If it has another job's files, rename it to `NAME.before-JOB_ID` first.

    The daemon and the supervisor call this concurrently. A rename onto a non-empty directory fails, so each rename
    succeeds for only one of them.
    """
    staging = directory.with_name(f".{directory.name}.{uuid.uuid4().hex}")
    staging.mkdir(parents=True)
    try:
        (staging / _OWNER_FILE).write_text(job_id)
        if not _rename_or_find_claim(staging, directory, job_id):
            with contextlib.suppress(OSError):
                directory.rename(directory.with_name(f"{directory.name}.before-{job_id}"))
            if not _rename_or_find_claim(staging, directory, job_id):
                raise FileExistsError(f"{directory} contains the files of another job and cannot be renamed")
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def read_owner_job_id(directory: Path) -> str | None:
    """The job that has claimed `directory`, if any."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return (directory / _OWNER_FILE).read_text()
    return None


def _rename_or_find_claim(staging: Path, directory: Path, job_id: str) -> bool:
    with contextlib.suppress(OSError):
        staging.rename(directory)
    return read_owner_job_id(directory) == job_id
