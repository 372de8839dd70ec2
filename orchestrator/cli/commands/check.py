"""`slurmserve check`."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import click

from orchestrator.cli.garbage_collection import defer_garbage_collection
from orchestrator.cli.options import cluster_option, load_selected_cluster, recipes_argument, set_option, unset_option
from orchestrator.cli.output import json_option, print_json, print_warnings
from orchestrator.model.errors import SlurmserveError
lazy from orchestrator.checks.runner import convert_error_to_findings, run_checks
lazy from orchestrator.checks.sweep_outliers import find_outliers, summarize_variant
lazy from orchestrator.config.cluster_model import ClusterConfig
lazy from orchestrator.config.recipes import RecipeVariant, Rejected, load_recipes
lazy from orchestrator.host.base import Host
lazy from orchestrator.host.factory import run_with_host
lazy from orchestrator.model.finding import Finding
lazy from orchestrator.model.records import replace
lazy from orchestrator.planner.planning import build_plan
lazy from orchestrator.planner.request import PlanRequest
lazy from orchestrator.slurm.client import SlurmClient
lazy from orchestrator.slurm.errors import SlurmUnavailableError

_SLURM_TIMEOUT_S = 15.0


@click.command("check")
@recipes_argument
@cluster_option
@set_option
@unset_option
@click.option("--waive", multiple=True, metavar="RULE", help="Report this rule's findings without failing.")
@json_option
@defer_garbage_collection()
def command(
    recipes: tuple[str, ...],
    cluster: str | None,
    sets: tuple[str, ...],
    unsets: tuple[str, ...],
    waive: tuple[str, ...],
    as_json: bool,
) -> None:
    """Run the preflight checks, without allocating a GPU.

    Checks recipes against their images, their models, the cluster and each other, and exits with 1 on an
    error. Skipped checks are listed last, on standard error with --json.

    \b
    Examples:
      slurmserve check recipe.yaml --cluster gb300
      slurmserve check recipes/ --json
    """
    cluster_config = load_selected_cluster(cluster)
    print_warnings(cluster_config.warnings)
    variants = load_recipes(recipes, sets=sets, unsets=unsets, cwd=Path.cwd())
    printer = _FindingPrinter(as_json)
    run_with_host(cluster_config.ssh, lambda host: _check_variants(variants, cluster_config, host, waive, printer))
    if printer.print_summary():
        raise SystemExit(1)


async def _check_variants(
    variants: Iterable[RecipeVariant | Rejected],
    cluster: ClusterConfig,
    host: Host,
    waive: tuple[str, ...],
    printer: _FindingPrinter,
) -> None:
    env, slurm = dict(os.environ), SlurmClient(host, cluster.env, timeout_s=_SLURM_TIMEOUT_S)
    request = PlanRequest(env=env, cwd=os.getcwd())
    has_probed_segment = False
    summaries = []
    for variant in variants:
        printer.variant_count += 1
        try:
            if isinstance(variant, Rejected):
                raise variant.error
            planned = build_plan(variant, cluster, request)
            if not has_probed_segment and any("segment" in part for part in planned.sbatch):
                has_probed_segment = True
                with contextlib.suppress(SlurmUnavailableError):
                    request = replace(request, segment=await slurm.has_segment())
                planned = planned if request.segment else build_plan(variant, cluster, request)
        except SlurmserveError as error:
            printer.print_findings(convert_error_to_findings(variant.path, variant.variant, error))
            continue
        planned = replace(planned, policy=replace(planned.policy, waive=planned.policy.waive + waive))
        result = await run_checks(
            variant, planned, cluster, host=host, slurm=slurm, env=env, prepared=None, is_submission=False
        )
        printer.print_findings(result.findings)
        printer.unchecked.update(result.unchecked)
        summaries.append(summarize_variant(variant, planned.policy.waive))
    printer.print_findings(find_outliers(summaries))


def _print_finding(finding: Finding) -> None:
    prefix = "" if finding.variant in (None, "base") else f"{finding.variant}: "
    click.echo(replace(finding, message=prefix + finding.message))


class _FindingPrinter:
    """Prints findings incrementally, and counts them for the summary."""

    def __init__(self, as_json: bool) -> None:
        self.variant_count = 0
        self.unchecked: Counter[str] = Counter()
        self._as_json = as_json
        self._printed: set[Finding] = set()
        self._notes_by_rule: dict[str, list[Finding]] = defaultdict(list)

    def print_findings(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            # A finding in a recipe's `base` section repeats in every variant, but is printed and counted once.
            common = replace(finding, variant=None)
            if self._as_json:
                print_json(finding)
            elif finding.severity == "note":
                self._notes_by_rule[finding.rule].append(finding)
            elif common not in self._printed:
                _print_finding(finding)
            self._printed.add(common)

    def print_summary(self) -> int:
        """Print the notes, the skipped checks and the totals. Return the number of errors."""
        # Whole sweeps have the same deliberate setting, and a note for each variant would bury the warnings.
        for note, *others in self._notes_by_rule.values():
            _print_finding(note)
            if others:
                subject = "1 more variant has" if len(others) == 1 else f"{len(others)} more variants have"
                click.echo(f"  {subject} this note; --json lists each.")
        for text, count in self.unchecked.items():
            click.echo(f"not checked{f' in {count} variants' * (count > 1)}: {text}", err=self._as_json)
        error_count = sum(finding.is_blocking for finding in self._printed)
        if not self._as_json:
            note_count = sum(finding.severity == "note" for finding in self._printed)
            counts = {"variant": self.variant_count, "error": error_count}
            counts["warning"] = len(self._printed) - error_count - note_count
            counts |= {"note": len(self._notes_by_rule)} if note_count else {}
            summary = ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
            click.echo(summary + (f", {len(self.unchecked)} not checked" if self.unchecked else ""))
        return error_count
