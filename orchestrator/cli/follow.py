"""Follows jobs until they end. Progress goes to standard error, and the outcome to standard output."""

import sys
import time
from collections import deque
from collections.abc import Callable, Sequence

import click

from orchestrator.cli.outage import OutageHandler
from orchestrator.cli.output import print_output
from orchestrator.cli.views.cause import format_cause
from orchestrator.cli.views.jobs import (
    format_activity,
    format_endpoint,
    format_job_heading,
    format_jobs,
    format_progress,
    format_state_counts,
    is_serving,
)
from orchestrator.cli.views.live import LiveDisplay, open_live_display
from orchestrator.cli.views.results import format_results
from orchestrator.cli.views.text import format_fields, indent_lines, sanitize_text
from orchestrator.model.events import Event
from orchestrator.model.job import INACTIVE_STATES, JobView
lazy from orchestrator.client.client import Client

EXIT_INTERRUPTED = 130
_MAX_RECENT_EVENTS = 200
_MAX_DISPLAYED_JOBS = 12


def follow_jobs(client: Client, refs: Sequence[str], *, as_json: bool, until_ready: bool = False) -> int:
    """Return the exit status: 0 if every job has succeeded or, with `until_ready`, is serving."""

    def is_done(job: JobView) -> bool:
        return job.state in INACTIVE_STATES or (until_ready and is_serving(job))

    try:
        jobs = client.select(refs)
        if not all(map(is_done, jobs)):
            with open_live_display(sys.stderr) as progress:
                if len(jobs) == 1:
                    jobs = [_follow_single_job(client, jobs[0], progress, is_done)]
                else:
                    jobs = _follow_multiple_jobs(client, refs, progress, is_done)
    except KeyboardInterrupt:
        names = " ".join(refs)
        next_commands = [("follow", f"slurmserve wait {names}"), ("cancel", f"slurmserve cancel {names}")]
        click.echo(f"\nDetached; nothing was cancelled.\n{format_fields(next_commands)}", err=True)
        return EXIT_INTERRUPTED
    print_output(jobs, _format_outcome(jobs), as_json)
    return 0 if all(job.state == "succeeded" or is_serving(job) for job in jobs) else 1


class EventPrinter:
    """Prints events, omitting a failure message that an earlier event has already shown."""

    def __init__(self, progress: LiveDisplay) -> None:
        self._progress = progress
        self._recent: deque[str] = deque(maxlen=_MAX_RECENT_EVENTS)

    def print_event(self, event: Event) -> None:
        message = event.message
        # The next state event, or the outcome, repeats these.
        if event.kind in ("ended", "attempt_failed"):
            return
        if event.kind in ("point", "teardown"):
            # Other steps emit events between a failure and the teardown, so the last event is not enough.
            printed_suffix = next(filter(message.endswith, self._recent), "")
            message = message.removesuffix(printed_suffix).rstrip(": ")
        elif event.kind != "state":
            self._recent.appendleft(message)
        self._progress.print_line(f"{_format_time_of_day(event.time)}  {indent_lines(message, ' ' * 10)}")


def _follow_single_job(
    client: Client, job: JobView, progress: LiveDisplay, is_done: Callable[[JobView], bool]
) -> JobView:
    last_seq = 0
    event_printer = EventPrinter(progress)
    printed_endpoint = None
    outages = OutageHandler(progress.print_line)
    while True:
        with outages:
            while events := client.events(job.job, after=last_seq):
                last_seq = events[-1].seq
                for event in events:
                    event_printer.print_event(event)
        if is_done(job):
            return job
        if job.benchmark == "manual" and is_serving(job) and job.endpoint != printed_endpoint:
            printed_endpoint = job.endpoint
            progress.print_line(format_endpoint(job))
        progress.redraw(f"\n{format_progress(job)}")
        job = client.job(job.job, after=job.revision, wait_s=1 if progress.is_interactive or outages.is_ongoing else 30)


def _follow_multiple_jobs(
    client: Client, refs: Sequence[str], progress: LiveDisplay, is_done: Callable[[JobView], bool]
) -> list[JobView]:
    states: dict[str, str] = {}
    for jobs in client.watch(refs):
        for job in jobs:
            if states.get(job.job, "queued") != job.state:
                states[job.job] = job.state
                line = f"{_format_time_of_day(time.time())}  {format_job_heading(job)}"
                progress.print_line(f"{line}  {sanitize_text(format_activity(job))}".rstrip())
        if all(map(is_done, jobs)):
            break
        if progress.is_interactive:
            active_jobs = sorted((job for job in jobs if not is_done(job)), key=lambda job: not job.steps)
            progress.redraw(f"\n{format_jobs(active_jobs[:_MAX_DISPLAYED_JOBS])}\n{format_state_counts(jobs)}")
    return jobs


def _format_outcome(jobs: Sequence[JobView]) -> str:
    parts = [format_results(jobs)]
    for job in jobs:
        lines = [format_job_heading(job)]
        if is_serving(job):
            lines.append(format_endpoint(job))
        elif job.state != "succeeded":
            lines.append(format_cause(job.cause) if job.cause else "")
            release = f"slurmserve retry {job.sweep or job.job}" if job.state == "held" else None
            lines.append(format_fields([("note", job.reason), ("release", release), ("directory", job.directory)]))
        elif len(jobs) == 1:
            lines.append(format_fields([("directory", job.directory)]))
        else:
            continue
        parts.append("\n".join(filter(None, lines)))
    if len(jobs) > 1:
        parts.append(format_state_counts(jobs))
    return "\n\n".join(filter(None, parts))


def _format_time_of_day(timestamp: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(timestamp))
