"""Prints the lines of a job's logs that match a pattern. The daemon does the search."""

import click

from orchestrator.cli.output import print_json_lines
from orchestrator.cli.views.text import sanitize_text
from orchestrator.client.client import Client
from orchestrator.model.job import JobView
from orchestrator.model.logs import LogMatch


def print_matches(
    client: Client,
    job: JobView,
    step: str | None,
    pattern: str,
    *,
    attempt: int | None,
    ignore_case: bool,
    as_json: bool,
) -> bool:
    """Search the logs of `step`, which may be a role, or else all logs. Return whether any line matched."""
    names = [status.name for status in job.steps if status.role == step] or ([step] if step else [])
    shows_attempt = attempt is None and len(job.attempts) > 1
    cursor, has_match = None, False
    while True:
        page = client.search_logs(
            job.job, pattern, names=names, attempt=attempt, regex=True, ignore_case=ignore_case, cursor=cursor
        )
        if as_json:
            print_json_lines(page.matches)
        elif page.matches:
            click.echo("\n".join(_format_match(match, shows_attempt) for match in page.matches))
        cursor, has_match = page.next_cursor, has_match or bool(page.matches)
        if cursor is None:
            return has_match


def _format_match(match: LogMatch, shows_attempt: bool) -> str:
    prefix = f"attempt {match.attempt} " if shows_attempt else ""
    return sanitize_text(f"{prefix}{match.step or match.name}:{match.line}: {match.text}")
