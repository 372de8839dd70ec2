import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, get_args

import click

from orchestrator.cli.connection import (
    attach_cluster,
    complete_job,
    connect_to_daemon,
    is_sweep,
)
from orchestrator.cli.garbage_collection import defer_garbage_collection
from orchestrator.cli.options import cluster_option
from orchestrator.cli.output import json_option, print_output
from orchestrator.cli.views.jobs import format_job, format_jobs, format_progress, format_sweep, warn_about_damaged_files
from orchestrator.cli.views.live import open_live_display
from orchestrator.model.errors import UsageError
from orchestrator.model.job import INACTIVE_STATES, JobView, State
lazy from orchestrator.client.client import Client

_PAGE_SIZE = 1000
_ALLOCATED_STATES: tuple[State, ...] = ("starting", "running", "stopping")


class _StatusSnapshot(NamedTuple):
    values: Sequence[object]
    """The records that --json prints."""
    text: str
    is_final: bool = False


@click.command()
@click.argument("refs", nargs=-1, metavar="[JOB|SWEEP]...", shell_complete=complete_job)
@click.option("-w", "--watch", is_flag=True, help="Refresh continuously, and show each worker's phase.")
@click.option("--state", "states", multiple=True, type=click.Choice(get_args(State)), metavar="STATE",
              help="List only jobs in this state, such as running or failed.")  # fmt: skip
@click.option("--tag", help="List only jobs with this tag.")
@click.option("--search", metavar="TEXT", help="List only jobs whose name contains TEXT.")
@click.option("-n", "--limit", type=click.IntRange(1), default=20, show_default=True, help="Number of jobs to list.")
@click.option("-a", "--all", "select_all", is_flag=True, help="List every job.")
@cluster_option
@json_option
@defer_garbage_collection()
def command(
    refs: tuple[str, ...], watch: bool, limit: int, select_all: bool, cluster: str | None, as_json: bool, **filters: Any
) -> None:
    """List jobs, or show the details of jobs and sweeps.

    The list has the newest jobs and all jobs with an allocation. JOB is a job id, an id prefix or a Slurm id.

    \b
    Examples:
      slurmserve status --watch
      slurmserve status k3f9 --json
      slurmserve status --state failed --all
    """
    if refs and any(filters.values()):
        raise UsageError("--state, --tag and --search cannot be combined with JOB or SWEEP")
    client = connect_to_daemon()
    if cluster:
        attach_cluster(client, cluster)
    count = sys.maxsize if select_all else limit

    def fetch_snapshot() -> _StatusSnapshot:
        return _fetch_details(client, refs) if refs else _fetch_job_list(client, count, filters, phases=watch)

    if not refs:
        warn_about_damaged_files(client.info().damaged_files)
    if watch:
        with suppress(KeyboardInterrupt):
            _watch_snapshots(fetch_snapshot, as_json)
    else:
        snapshot = fetch_snapshot()
        print_output(snapshot.values, snapshot.text, as_json)


def _fetch_details(client: Client, refs: Sequence[str]) -> _StatusSnapshot:
    values: list[object] = []
    texts = []
    jobs: list[JobView] = []
    for ref in refs:
        if is_sweep(ref):
            sweep = client.sweep(ref)
            members = client.select([sweep.sweep])
            values.append(sweep)
            texts.append(format_sweep(sweep, members))
            jobs += members
        else:
            jobs.append(client.job(ref))
            values.append(jobs[-1])
            texts.append(format_job(jobs[-1]))
    return _StatusSnapshot(values, "\n\n".join(texts), all(job.state in INACTIVE_STATES for job in jobs))


def _fetch_job_list(client: Client, count: int, filters: dict[str, Any], *, phases: bool) -> _StatusSnapshot:
    page = client.jobs(limit=min(count, _PAGE_SIZE), **filters)
    jobs = list(page.jobs)
    while page.next_cursor and len(jobs) < count:
        page = client.jobs(limit=min(count - len(jobs), _PAGE_SIZE), cursor=page.next_cursor, **filters)
        jobs += page.jobs
    if page.next_cursor and not filters["states"]:
        listed = {job.job for job in jobs}
        allocated_jobs = client.jobs(
            limit=_PAGE_SIZE, states=_ALLOCATED_STATES, tag=filters["tag"], search=filters["search"]
        ).jobs
        jobs += [job for job in allocated_jobs if job.job not in listed]
    parts = [format_jobs(jobs) if jobs else "No jobs."]
    if page.total > len(jobs):
        parts[0] += f"\n{len(jobs):,} of {page.total:,} jobs; --all lists the rest."
    if phases:
        active_jobs = (job for job in jobs if job.state in _ALLOCATED_STATES and job.steps)
        parts = [*map(format_progress, active_jobs), *parts]
    return _StatusSnapshot(jobs, "\n\n".join(parts))


def _watch_snapshots(fetch_snapshot: Callable[[], _StatusSnapshot], as_json: bool) -> None:
    """Redraw every second. On a non-interactive output, print a snapshot after each change instead."""
    printed_revisions = None
    with open_live_display(sys.stdout, allow_redraw=not as_json) as display:
        while not (snapshot := fetch_snapshot()).is_final:
            display.redraw(snapshot.text)
            revisions = [value.revision if isinstance(value, JobView) else value for value in snapshot.values]
            if not display.is_interactive and revisions != printed_revisions:
                print_output(snapshot.values, f"{snapshot.text}\n", as_json)
                printed_revisions = revisions
            time.sleep(1)
    print_output(snapshot.values, snapshot.text, as_json)
