"""Waits for a submission's canary, and prints its verdict."""

import sys
from collections.abc import Callable, Sequence

import click

from orchestrator.cli.follow import EXIT_INTERRUPTED
from orchestrator.cli.outage import OutageHandler
from orchestrator.cli.views.text import format_count, format_duration, sanitize_text
from orchestrator.model.canary import CanaryStatus
from orchestrator.model.job import INACTIVE_STATES, JobView
lazy from orchestrator.client.client import Client

_WAIT_S = 30.0


def print_canary_points(jobs: Sequence[JobView]) -> None:
    for job in jobs:
        if job.canary and (names := job.canary.points.get(job.job)):
            click.echo(sanitize_text(f"Canary: {', '.join(names)} of {job.job}"), err=True)


def await_canary(client: Client, jobs: Sequence[JobView]) -> int:
    """Print the verdict once there is one, and return the exit status: 1 if the canary has failed.

    After a failure it also waits for the jobs to stop, since `retry` skips a job that is not yet held.
    """
    if not (first := next((job for job in jobs if job.canary), None)):
        return 0
    members = [job for job in jobs if job.canary == first.canary]
    resumed_count = sum(map(_count_other_points, members))
    try:
        canary = _wait_for_job(client, first, lambda job: not (job.canary and job.canary.verdict == "running")).canary
        assert canary is not None
        if canary.verdict == "failed":
            members = [_wait_for_job(client, job, lambda job: job.state in INACTIVE_STATES) for job in members]
    except KeyboardInterrupt:
        click.echo("\nDetached; the daemon still judges the canary.", err=True)
        sys.exit(EXIT_INTERRUPTED)
    run_count = sum(map(_count_other_points, members)) - resumed_count
    click.echo("\n".join(map(sanitize_text, format_verdict(canary, run_count, first.sweep or first.job))), err=True)
    return int(canary.verdict == "failed")


def format_verdict(canary: CanaryStatus, run_count: int, ref: str) -> list[str]:
    """`run_count` is how many of the other points ran before their jobs stopped."""
    if canary.verdict == "passed":
        return [f"The canary is within {canary.max_regression:g}% of {canary.baseline}, or within noise."]
    lines = [f"The canary failed against {canary.baseline}:", *(f"  {finding}" for finding in canary.findings)]
    if (held_count := canary.other_point_count - run_count) > 0:
        others = format_count(canary.other_point_count, "other point")
        share, subject = (f"{held_count} of the {others}", "all of them") if run_count else (others, "they")
        saving = f" In the baseline {subject} took {format_duration(canary.other_gpu_s)} of GPU time, plus bring-ups."
        lines.append(f"Held: {share}.{saving if canary.other_gpu_s else ''}")
        lines.append(f"Release them with: slurmserve retry {ref}")
    return lines


def _wait_for_job(client: Client, job: JobView, condition: Callable[[JobView], bool]) -> JobView:
    outages = OutageHandler(lambda line: click.echo(line, err=True))
    while not condition(job):
        with outages:
            job = client.job(job.job, after=job.revision, wait_s=_WAIT_S)
    return job


def _count_other_points(job: JobView) -> int:
    """Return the number of planned points outside the canary that have a result."""
    names = {point.planned_name for point in job.points if point.required and point.verdict != "invalid"}
    return len(names.difference(job.canary.points.get(job.job, ()) if job.canary else ()))
