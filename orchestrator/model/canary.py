"""The canary of a submission: a few points that run first, and decide whether the rest runs."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True, slots=True)
class CanaryStatus:
    """Every job of the submission has an equal one."""

    baseline: str
    """The job, sweep or directory that the points are compared with."""
    max_regression: float
    """The loss that a point may show, in percent."""
    points: dict[str, tuple[str, ...]]
    """The names of the canary's points, by job id."""
    other_point_count: int
    """The number of the submission's points that are not in the canary."""
    other_gpu_s: float
    """The GPU time that those points took in the baseline, without bring-ups."""
    verdict: Literal["running", "passed", "failed"] = "running"
    findings: tuple[str, ...] = ()
    """Why the canary failed."""

    def is_blocking(self, job_id: str) -> bool:
        """Whether the job has to wait for the verdict."""
        return self.verdict == "running" and job_id not in self.points
