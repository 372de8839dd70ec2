"""What the submitter adds to a recipe and a cluster."""

from collections.abc import Mapping

from msgspec import Struct


class PlanRequest(Struct, frozen=True, kw_only=True):
    env: Mapping[str, str]
    """The submitter's variables."""
    cwd: str
    rehearse: bool = False
    serve_only: bool = False
    setup_script: str | None = None
    """Replaces the recipe's."""
    segment: bool = True
    """This Slurm has `--segment`."""
    srtctl: bool = False
    """The job comes from `apply`, whose callers expect srt-slurm's limits."""
    for_launcher: bool = False
    """The job comes from `submit --output`: it has retries, and its caller judges the results as under `apply`."""
