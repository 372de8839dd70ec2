"""Creates and archives an attempt's log directory."""

import contextlib
import shutil
from pathlib import Path

from orchestrator.host.outputs import claim_output_directory
from orchestrator.model.attempt import AttemptSpec
from orchestrator.model.layout import AttemptDirectory
from orchestrator.supervisor.common.status_writer import StatusWriter


def create_log_directory(directory: AttemptDirectory, spec: AttemptSpec, job_id: str) -> tuple[Path, Path | None]:
    """Return the log directory and, for srtctl's output layout, the path of the job's plain-text event log."""
    if not spec.outputs:
        directory.logs_directory.mkdir(exist_ok=True)
        sweep_log = directory.logs_directory / f"sweep_{job_id}.log"
        return directory.logs_directory, sweep_log if spec.plan.benchmark.for_launcher else None
    log_directory = Path(spec.outputs, job_id, "logs")
    # A daemon that writes specs of format 1 does not claim output directories.
    if spec.format > 1:
        claim_output_directory(log_directory.parent, spec.job)
    # Unlike the job directory, `outputs` is open to other accounts, and a step can print a secret.
    log_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (mode := log_directory.stat().st_mode) & 0o077:
        log_directory.chmod(mode & 0o7700)
    with contextlib.suppress(FileExistsError):
        directory.logs_directory.symlink_to(log_directory)
    return log_directory, log_directory / f"sweep_{job_id}.log"


def archive_logs(log_directory: Path, status_writer: StatusWriter, archive_directory: Path) -> None:
    """Move a deployment's logs to `archive_directory`, so that they are not mistaken for the next one's."""
    archive_directory.mkdir(parents=True, exist_ok=True)
    step_logs = [Path(status.log) for status in status_writer.steps.values() if status.role != "client"]
    for log in (*step_logs, log_directory / "stacks"):
        if log.parent == log_directory and log.exists():
            shutil.move(log, archive_directory)
