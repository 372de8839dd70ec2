"""The paths of a job's files. Each file has exactly one writer."""

import re
from dataclasses import dataclass
from pathlib import Path

JOB_ID_PATTERN = re.compile(r"[a-p][a-z2-7]{7}")


@dataclass(frozen=True)
class JobDirectory:
    """A job's directory, accessible only to its owner. The daemon writes the files at this level."""

    path: Path

    @property
    def environment_file(self) -> Path:
        """The submitter's variables: `{"format": 1, "variables": {...}}`."""
        return self.path / "environment.json"

    @property
    def events_file(self) -> Path:
        return self.path / "events.jsonl"

    def get_attempt(self, number: int) -> AttemptDirectory:
        return AttemptDirectory(self.path / "attempts" / str(number))


@dataclass(frozen=True)
class AttemptDirectory:
    path: Path

    @property
    def job_directory(self) -> JobDirectory:
        return JobDirectory(self.path.parent.parent)

    @property
    def spec_file(self) -> Path:
        """An AttemptSpec, written by the daemon."""
        return self.path / "order.json"

    @property
    def cancel_file(self) -> Path:
        """Created by the daemon to cancel only this attempt, leaving its allocation to other jobs."""
        return self.path / "cancel"

    @property
    def offers_directory(self) -> Path:
        """One file for each attempt that the daemon offers to this allocation, containing that attempt's path.

        The supervisor accepts offers in name order by renaming them into `accepted_offers_directory`. The daemon
        withdraws an offer by removing it. Only one of the two operations can succeed.
        """
        return self.path / "offers"

    @property
    def accepted_offers_directory(self) -> Path:
        return self.path / "taken"

    @property
    def standby_directory(self) -> Path:
        """Shared by all jobs. It has a file for each attempt that is pending in Slurm and may run in the allocation of
        another job. The file contains the attempt's path, and its name starts with the allocation digest."""
        return self.job_directory.path.parent / ".standby"

    @property
    def claim_file(self) -> Path:
        """An AttemptClaim. The supervisor that creates it runs the attempt."""
        return self.path / "claim.json"

    @property
    def quarantined_file(self) -> Path:
        """Created by the daemon when a node of this allocation is quarantined, so that it takes no standby job."""
        return self.path / "quarantined"

    @property
    def status_file(self) -> Path:
        """An AttemptStatus, written by the supervisor."""
        return self.path / "report.json"

    @property
    def events_file(self) -> Path:
        """Written by the supervisor."""
        return self.path / "events.jsonl"

    @property
    def logs_directory(self) -> Path:
        """The steps' logs and the results. Containers mount it at `/logs`."""
        return self.path / "logs"

    @property
    def supervisor_log(self) -> Path:
        """The output of the batch script."""
        return self.path / "supervisor.log"
