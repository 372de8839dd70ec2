"""Runs every rule on one plan."""

import importlib
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from orchestrator.checks.context import MissingFact
from orchestrator.checks.declarative_rules import load_declarative_rules
from orchestrator.checks.fact_cache import FactCache
from orchestrator.checks.fact_collection import collect_facts
from orchestrator.checks.registry import RULES
from orchestrator.checks.sweep_outliers import OUTLIER_RULE
from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.problems import ConfigError, ConfigProblem, find_closest_match, sort_problems
from orchestrator.config.recipes import RecipeVariant
from orchestrator.host.base import Host
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.finding import Finding
from orchestrator.model.plan import Plan
from orchestrator.model.prepared import PreparedArtifacts
from orchestrator.model.records import replace
from orchestrator.slurm.client import SlurmClient
lazy from orchestrator.model.secrets import SecretRedactor

for _module in sorted(Path(__file__).with_name("rules").glob("[!_]*.py")):
    importlib.import_module(f"orchestrator.checks.rules.{_module.stem}")

_OTHER_RULES = ("duplicate-key", "no-effect", "plan", OUTLIER_RULE)
SUPERVISOR_RULES = (
    "node-gpus",
    "node-gpus-idle",
    "node-rdma",
    "node-disk",
    "node-open-files",
    "node-paths",
    "node-cpus",
    "node-memlock",
    "model-output",
)
"""Rules that run inside the allocation. `policy.waive` may also name them."""
_get_fact_cache: Callable[..., FactCache] = lru_cache(maxsize=16)(FactCache)


class CheckResult(Struct, frozen=True):
    findings: tuple[Finding, ...]
    unchecked: tuple[str, ...]
    """Each entry names rules that could not run, and the reason."""

    @property
    def errors(self) -> list[Finding]:
        """The findings that block a submission."""
        return [finding for finding in self.findings if finding.is_blocking]


async def run_checks(
    variant: RecipeVariant,
    plan: Plan,
    cluster: ClusterConfig,
    *,
    host: Host,
    slurm: SlurmClient,
    env: Mapping[str, str],
    prepared: PreparedArtifacts | None,
    is_submission: bool = True,
) -> CheckResult:
    """Run every rule. If `prepared` is None, only cached images and models are used, and none is fetched.

    Unless `is_submission`, a launcher may add to `env` before the job is submitted.
    Calls with the same `host` and `slurm` share Slurm's responses for 30 seconds. Raise SlurmserveError if a
    site's rule file is invalid or the host is unreachable.
    """
    rules = RULES | await load_declarative_rules(host, cluster.rule_dirs)
    context = await collect_facts(variant, plan, cluster, env, prepared, _get_fact_cache(host, slurm))
    context = replace(context, is_submission=is_submission)

    problems = list(variant.problems)
    for text in (text for text in plan.warnings if text not in variant.warnings):
        location = re.match(rf"{re.escape(variant.path)}(?::(\d+))?: ", text)
        line = int(location[1]) if location and location[1] else None
        problems.append(ConfigProblem("plan", text[location.end() :] if location else text, "", line, fatal=False))
    skipped: dict[str, dict[str, None]] = {}
    for name, rule in rules.items():
        for result in rule(context):
            if isinstance(result, MissingFact):
                skipped.setdefault(result.reason, {})[name] = None
            else:
                line = variant.find_line(*result.keys)
                problems.append(ConfigProblem(name, result.message, result.fix, line, result.is_error, result.is_note))
    for name in set(plan.policy.waive) - {*rules, *SUPERVISOR_RULES, *_OTHER_RULES}:
        match = find_closest_match(name, [*rules, *SUPERVISOR_RULES])
        fix = f"Did you mean `{match}`?" if match else "Remove it."
        line = variant.find_line("policy", "waive")
        problems.append(ConfigProblem("no-effect", f"no rule is named `{name}`", fix, line, fatal=False))

    unchecked = tuple(f"{', '.join(names)}: {reason}" for reason, names in skipped.items())
    if not problems:
        # Importing and building the redactor takes a noticeable part of a clean `check`.
        return CheckResult((), unchecked)
    redact = SecretRedactor(env, variant.recipe.environment, *(role.env for role in context.roles))
    findings = (
        replace(
            _convert_problem(variant.path, variant.variant, problem),
            message=redact(problem.message),
            waived=problem.rule in plan.policy.waive,
        )
        for problem in sort_problems(problems)
    )
    return CheckResult(tuple(findings), unchecked)


def convert_error_to_findings(recipe: str, variant: str | None, error: SlurmserveError) -> Iterator[Finding]:
    """Yield the findings of a variant that cannot be loaded or planned. They cannot be waived."""
    line = error.where.removeprefix(f"{recipe}:")
    plan_problem = ConfigProblem("plan", error.what, error.hint, int(line) if line.isdecimal() else None)
    for problem in error.problems if isinstance(error, ConfigError) else [plan_problem]:
        yield _convert_problem(recipe, variant, problem)


def _convert_problem(recipe: str, variant: str | None, problem: ConfigProblem) -> Finding:
    return Finding(
        recipe=recipe,
        variant=variant,
        line=problem.line,
        rule=problem.rule,
        severity="error" if problem.fatal else "note" if problem.is_note else "warning",
        message=problem.message,
        fix=problem.fix,
    )
