"""Selects the points of a canary, and judges them against a baseline."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low

from orchestrator.model.records import replace
from orchestrator.model.results import PointResult
from orchestrator.report.compare import compare_runs
from orchestrator.report.conditions import find_changed_conditions
from orchestrator.report.matching import RunGroup, match_points, match_runs
from orchestrator.report.measures import PER_GPU, PER_USER
from orchestrator.report.runs import BenchmarkRun

_Z_95 = 1.96


@dataclass(frozen=True, kw_only=True, eq=False)
class PlannedRun:
    run: BenchmarkRun
    """Its points are the planned ones, with their loads and without metrics."""
    family: Hashable
    """Equal for runs that a bad image or model would affect alike."""
    gpu_count: int


@dataclass(frozen=True, kw_only=True)
class CanaryCandidate:
    planned: PlannedRun
    point: str
    baseline: tuple[BenchmarkRun, ...]
    """The baseline's runs of the same variant."""
    concurrency: int
    gpu_s: float


def list_candidates(planned_runs: Sequence[PlannedRun], baseline: Sequence[BenchmarkRun]) -> list[CanaryCandidate]:
    """Return the planned points for which `baseline` has a valid result."""
    planned_by_run = {planned.run: planned for planned in planned_runs}
    return [
        candidate
        for group in match_runs(baseline, list(planned_by_run))
        for run in group.b
        for candidate in _match_planned_points(planned_by_run[run], tuple(group.a))
    ]


def select_canary(candidates: Sequence[CanaryCandidate]) -> list[CanaryCandidate]:
    """Return, for each family, its cheapest point of a low concurrency and its cheapest of a high one.

    A low concurrency shows the latency of one request, and a high one the throughput of a batch. The second point
    is taken from the first one's run if possible, since that saves a bring-up.
    """
    selected: list[CanaryCandidate] = []
    for family in dict.fromkeys(candidate.planned.family for candidate in candidates):
        members = [candidate for candidate in candidates if candidate.planned.family == family]
        threshold = median_low({member.concurrency for member in members})
        low = min((member for member in members if member.concurrency <= threshold), key=lambda member: member.gpu_s)
        high = (member for member in members if member.concurrency > threshold)
        selected += [low, *sorted(high, key=lambda member: (member.planned is not low.planned, member.gpu_s))[:1]]
    return selected


def find_regressions(
    baseline: Sequence[BenchmarkRun], run: BenchmarkRun, limit: float, *, is_complete: bool = True
) -> list[str]:
    """Describe each valid point of `run` that loses more than `limit` percent, and more than noise explains.

    Once `run` has all of its canary's results, it is also a finding that none of them can be compared.
    """
    pairs = [
        (group.a, group.b)
        for group in match_points(RunGroup(name="", a=baseline, b=[run]))
        if group.b and any(measurement.point.verdict == "valid" for measurement in group.a)
    ]
    if is_complete and not pairs:
        return [f"{run.name}: the baseline has no valid result for its points"]
    findings = []
    for old_measurements, new_measurements in pairs:
        valid = (each for each in old_measurements if each.point.verdict == "valid")
        old = max(valid, key=lambda each: each.point.ended_at)
        old_run, new_run = (
            replace(each.run, points=(_add_sampling_margins(each.point),), is_complete=True)
            for each in (old, new_measurements[-1])
        )
        findings += find_changed_conditions(old_run, new_run)
        findings += compare_runs([old_run], [new_run], limit=limit, allow_incomparable=True).failures
    return [f"{run.name}: {finding}" for finding in dict.fromkeys(findings)]


def _match_planned_points(planned: PlannedRun, baseline: tuple[BenchmarkRun, ...]) -> Iterator[CanaryCandidate]:
    results = [point for run in baseline for point in run.points if point.verdict == "valid"]
    for point in planned.run.points:
        # A command or a search gives its loads only with its results, so it stands for all of them.
        matches = [result for result in results if point.concurrency is None or _has_same_load(result, point)]
        if matches:
            # Reruns in the baseline count once.
            durations = {(each.planned_name, each.concurrency): _get_duration_s(each) for each in matches}
            yield CanaryCandidate(
                planned=planned,
                point=point.point,
                baseline=baseline,
                concurrency=max(each.concurrency or 0 for each in matches),
                gpu_s=planned.gpu_count * sum(set(durations.values())),
            )


def _has_same_load(result: PointResult, planned: PointResult) -> bool:
    lengths = ((result.isl, planned.isl), (result.osl, planned.osl))
    return result.concurrency == planned.concurrency and all(not (old and new) or old == new for old, new in lengths)


def _get_duration_s(point: PointResult) -> float:
    """The results of one command all have its start and end. A result of srt-slurm has only its duration."""
    return point.ended_at - point.started_at if point.started_at else point.metrics.get("duration", 0.0)


def _add_sampling_margins(point: PointResult) -> PointResult:
    """Give a point that was not repeated the confidence interval of its requests' mean time per token."""
    metrics = point.metrics
    if not (metrics.get("mean_tpot_ms") and metrics.get("completed") and "std_tpot_ms" in metrics):
        return point
    relative_margin = _Z_95 * metrics["std_tpot_ms"] / metrics["mean_tpot_ms"] / math.sqrt(metrics["completed"])
    names = (name for name in (PER_GPU.metric, PER_USER.metric) if name in metrics)
    return replace(point, metrics={f"ci95_{name}": metrics[name] * relative_margin for name in names} | metrics)
