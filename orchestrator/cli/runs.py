"""Loads the targets of `report` and `compare`."""

from collections.abc import Sequence

from orchestrator.cli.connection import connect_to_daemon
from orchestrator.cli.output import print_warnings
from orchestrator.cli.views.text import sanitize_text
from orchestrator.diagnosis.quoting import mask_log_text
from orchestrator.model.errors import NotFoundError
from orchestrator.model.policy import JobPolicy
from orchestrator.report.runs import BenchmarkRun
from orchestrator.report.sources.loader import iterate_run_warnings, load_runs


def load_target_runs(targets: Sequence[str], max_failed_share: float, price: float | None = None) -> list[BenchmarkRun]:
    """Return the runs of `targets` and print their warnings. Raises NotFoundError if none has a point."""
    policy = JobPolicy(max_failed_share=max_failed_share)
    runs = load_runs(targets, policy, connect=connect_to_daemon, mask_text=mask_log_text, price=price)
    print_warnings(map(sanitize_text, iterate_run_warnings(runs)))
    if not any(run.points for run in runs):
        hint = f"`slurmserve why {targets[0]}` may show the cause."
        raise NotFoundError("has no results", where=", ".join(targets), hint=hint)
    return runs
