"""The records of `srtctl apply --json`, their error codes, and the exit status that they imply."""

import json
from pathlib import Path
from typing import Any

import click

from orchestrator.cli.output import print_json
from orchestrator.config.problems import ConfigError
from orchestrator.model.errors import SlurmserveError, UsageError
from orchestrator.model.job import JobView, Refusal

type Record = dict[str, Any]

_SCHEMA_VERSION = 1
_EXIT_BAD_INVOCATION = 2
_EXIT_FAILED_AFTER_ACCEPTANCE = 3
# srtctl's codes, by the code of a SlurmserveError or a cause.
_ERROR_CODES = frozendict(
    usage="invocation_invalid",
    config="recipe_invalid",
    plan="recipe_invalid",
    check_failed="preflight_failed",
    image="preflight_failed",
    container="preflight_failed",
    stage="setup_incomplete",
    unsafe_home="setup_incomplete",
    submit_refused="sbatch_rejected",
    submit_limit="sbatch_rejected",
    submit_unknown="submission_failed",
    slurm_unavailable="submission_failed",
    daemon_unreachable="submission_failed",
    quarantine="submission_failed",
    storage="submission_failed",
)


class ApplyError(SlurmserveError):
    """A failure whose srtctl code is known where it occurs."""

    def __init__(self, srtctl_code: str, error: Exception) -> None:
        super().__init__(str(error))
        self.srtctl_code = srtctl_code


class RecordWriter:
    """Prints each record as JSON or as prose, and derives the exit status from those printed."""

    def __init__(self, *, as_json: bool, failures_file: Path | None) -> None:
        self._as_json = as_json
        self._failures_file = failures_file
        self._records: list[Record] = []

    def write_record(self, fields: Record) -> None:
        record = {"schema_version": _SCHEMA_VERSION} | fields
        self._records.append(record)
        if self._as_json:
            print_json(record)
        if record["status"] == "error":
            click.echo(f"error: {record['error']}", err=True)
            self._append_failure(record)
        elif record["status"] == "submitted":
            # Written as UTF-8 bytes: launchers match the check mark, which a CI runner's locale may not encode.
            click.echo(_format_submission(record).encode(), err=self._as_json)

    def compute_exit_status(self) -> int:
        codes = {record["code"] for record in self._records if record["status"] == "error"}
        if not codes:
            return 0
        if any(record["status"] == "accepted" for record in self._records):
            return _EXIT_FAILED_AFTER_ACCEPTANCE
        return _EXIT_BAD_INVOCATION if codes == {"invocation_invalid"} else 1

    def _append_failure(self, record: Record) -> None:
        if self._failures_file is None:
            return
        try:
            self._failures_file.parent.mkdir(parents=True, exist_ok=True)
            with self._failures_file.open("a") as file:
                file.write(f"{json.dumps(record)}\n")
        except OSError as error:
            click.echo(f"warning: --failures-file {self._failures_file}: {error.strerror}", err=True)


def _format_submission(record: Record) -> str:
    # Launchers parse the digits after "Job ", so no other line may contain that pattern.
    logs = f"{record['output_dir']}/logs"
    return (
        f"✅ Job {record['slurm_job_id']} submitted!\n"
        f"Logs: {logs}\n"
        f"Monitor: tail -f {logs}/sweep_{record['slurm_job_id']}.log\n"
        f"Status: slurmserve status {record['job']}"
    )


def describe_error(error: Exception) -> Record:
    return {"status": "error", "code": _classify_error(error), "error": str(error)}


def _classify_error(error: Exception) -> str:
    if isinstance(error, ApplyError):
        return error.srtctl_code
    if isinstance(error, ConfigError):
        if any(problem.rule in ("file", "selector") for problem in error.problems):
            return _ERROR_CODES[UsageError.code]
        if any(problem.message.startswith("`schema` must") for problem in error.problems):
            return "recipe_schema_unsupported"
    return _ERROR_CODES.get(error.code, "unknown") if isinstance(error, SlurmserveError) else "unknown"


def describe_refusal(refusal: Refusal, load_error: SlurmserveError | None) -> Record:
    """`load_error` is why the variant did not load, if it did not. Only `refusal` has its secrets masked."""
    code = _classify_error(load_error) if load_error else _ERROR_CODES.get(refusal.code, "unknown")
    issues = [{"code": finding.rule, "message": finding.message} for finding in refusal.findings if finding.is_blocking]
    # That rule asks `sbatch --test-only`.
    code = "sbatch_rejected" if {issue["code"] for issue in issues} == {"sbatch"} else code
    text = "\n".join(map(str, refusal.findings)) or refusal.error
    return {"status": "error", "code": code, "error": text} | ({"issues": issues} if issues else {})


def describe_unsubmitted_job(job: JobView) -> Record:
    """Return the error record of a job that ended before Slurm gave it an id."""
    cause = job.cause
    return {
        "status": "error",
        "code": _ERROR_CODES.get(cause.code, "unknown") if cause else "submission_failed",
        "error": f"{cause.cause} {cause.advice}".strip() if cause else f"{job.state}: {job.reason}",
        "job": job.job,
    }
