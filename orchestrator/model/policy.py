"""slurmserve's own settings: the `policy:` key of a recipe or a cluster."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class ConcurrencySearchPolicy(Struct, frozen=True, kw_only=True):
    """Find the highest concurrency that meets every goal given here."""

    max_p99_ttft_ms: Annotated[float, Meta(gt=0)] | None = None
    """Goal: the 99th percentile of the time to first token is at most this."""
    max_p99_itl_ms: Annotated[float, Meta(gt=0)] | None = None
    """Goal: the 99th percentile of the gap between tokens is at most this."""
    min_tokens_per_user_s: Annotated[float, Meta(gt=0)] | None = None
    """Goal: each user gets at least this many output tokens a second."""
    min_concurrency: Annotated[int, Meta(ge=1)] = 1
    """The lowest concurrency to try."""
    max_concurrency: Annotated[int, Meta(ge=1)] = 4096
    """The highest concurrency to try."""
    precision: Annotated[float, Meta(gt=1)] = 2.0
    """Stop when a failing concurrency is at most this many times a passing one."""


class JobPolicy(Struct, frozen=True, kw_only=True):
    """Retries, deadlines, validity limits and reuse."""

    max_attempts: Annotated[int, Meta(ge=1, le=100)] = 3
    """The maximum number of allocations for a job. A job is retried only if the cause allows it."""
    retry_backoff_s: Annotated[float, Meta(ge=0)] = 30.0
    """The delay before the second attempt. It doubles for each further one."""
    restarts_in_allocation: Annotated[int, Meta(ge=0, le=100)] = 1
    """The number of times that a deployment is restarted inside its allocation after a transient failure."""
    priority: Annotated[int, Meta(ge=-1_000_000, le=1_000_000)] = 0
    """Jobs with a higher priority leave the daemon's queue first."""
    silence_s: Annotated[float, Meta(gt=0)] = 1800.0
    """Bring-up fails when no awaited step has logged a line or used the CPU or the disk for this long."""
    frozen_s: Annotated[float, Meta(gt=0)] = 20.0
    """A worker or node that neither answers nor progresses for this long is frozen."""
    stall_s: Annotated[float, Meta(gt=0)] = 300.0
    """A point fails when requests are in flight and nothing progresses for this long."""
    point_deadline_s: Annotated[float, Meta(gt=0)] | None = None
    """The maximum run time of one point or command. By default, until the job's time limit."""
    stop_grace_s: Annotated[float, Meta(ge=0)] = 1.0
    """The time between TERM and KILL at teardown."""
    time_limit_margin_s: Annotated[float, Meta(ge=0)] = 60.0
    """Stop cleanly this long before Slurm's time limit, but never more than a tenth of the limit."""
    max_failed_share: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    """The fraction of a point's requests that may fail while the point stays valid."""
    min_score: float | None = None
    """An accuracy score below this fails the job."""
    repeats: Annotated[int, Meta(ge=1, le=1000)] = 1
    """Measure each point this many times, and report confidence intervals."""
    search: ConcurrencySearchPolicy | None = None
    """Search for a concurrency instead of running the listed ones."""
    reuse: bool = True
    """Jobs with an equal deployment may share one bring-up, and jobs with equal nodes one allocation."""
    share_custom: bool = False
    """`custom` commands may share a deployment too."""
    prefetch_weights: bool = True
    """Read the weights into each node's page cache while the workers start."""
    compile_cache: bool = True
    """Keep the engines' compile and autotune caches between jobs."""
    setup: Literal["job", "baked"] = "job"
    """Run the setup script in the job, once for each container, or bake it into a derived image."""
    required_env: tuple[str, ...] = ()
    """Environment variables that the benchmark needs. A submission that lacks one is rejected."""
    waive: tuple[str, ...] = ()
    """Check rules to waive, by name. A waiver is recorded with the result."""
    ignored_inputs: tuple[str, ...] = ()
    """Variable names and absolute host paths, as glob patterns, that `--resume` and reuse do not compare."""

    def allows_sharing(self, benchmark_type: str) -> bool:
        """Whether a job with this policy and `benchmark_type` may run on the bring-up of another."""
        return self.reuse and benchmark_type != "manual" and (benchmark_type != "custom" or self.share_custom)
