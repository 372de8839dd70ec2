"""Compares two sets of runs: the change at each matched point, and whether B passes the regression gate."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from orchestrator.model.results import PointResult
from orchestrator.report.conditions import find_changed_conditions
from orchestrator.report.differences import FactDifference, find_differences, list_comparability_warnings
from orchestrator.report.matching import (
    PointGroup,
    RunGroup,
    RunMeasurement,
    get_request_rate,
    match_points,
    match_runs,
)
from orchestrator.report.measures import (
    BEST_CONCURRENCY,
    CACHED,
    MEASURES,
    OUTPUT,
    PER_GPU,
    PER_USER,
    SCORE,
    ReportMeasure,
)
from orchestrator.report.runs import BenchmarkRun

_MAX_CACHED_SHARE_GAP = 0.1
DEFAULT_GATED_KEYS = (PER_GPU.key, PER_USER.key, SCORE.key)
# Two or three repeats can give intervals wide enough to cover any loss, so they may at most double the
# limit, or add this to a smaller one.
_MIN_NOISE_PERCENT = 2
# sa-bench's default range ratio puts the mean 10% below the label, and a chat template adds a few tokens.
_MAX_LENGTH_RATIO = 1.25
# Some clients count a chat template on top of the labelled ISL.
_TEMPLATE_TOKENS = 64
# Keeps a loss of exactly the limit from failing through rounding.
_ROUNDING_TOLERANCE = 1e-9


# Not frozen: a comparison of large sweeps creates 100,000, and a frozen one takes three times as long.
@dataclass(kw_only=True, slots=True)
class MeasureChange:
    a: float
    b: float
    percent: float | None
    """None when A is 0."""
    within_noise: bool | None
    """None unless both points were repeated."""
    regression: bool


@dataclass(frozen=True, kw_only=True)
class MatchedPoint:
    name: str
    point: str
    isl: int | None
    osl: int | None
    concurrency: int | None
    mocker: bool
    changes: dict[str, MeasureChange]


@dataclass(frozen=True, kw_only=True)
class RunPair:
    a: str
    b: str
    name: str
    differences: list[FactDifference]


@dataclass(frozen=True, kw_only=True)
class RunComparison:
    comparable: bool
    warnings: list[str]
    points: list[MatchedPoint]
    unmatched: list[str]
    pairs: list[RunPair]
    failures: list[str]
    """Why B does not pass, when a limit was given."""


def compare_runs(
    a: Sequence[BenchmarkRun],
    b: Sequence[BenchmarkRun],
    *,
    limit: float | None,
    gated: Collection[str] = (),
    allow_incomparable: bool = False,
    shown: Collection[str] = (),
) -> RunComparison:
    """`limit` is the loss, in percent, that the `gated` measures, or else the default ones, may show.

    Whatever cannot be shown to be within it is a failure: a point that is unmatched, invalid or ambiguous,
    and, without `allow_incomparable`, a pair of runs with different models, GPU types or workloads.
    With `shown`, changes are computed only for those keys and the checked ones. It never affects the verdict.
    """
    reported = {key: measure for key, measure in MEASURES.items() if key in shown or measure is CACHED}
    gate = _RegressionGate(limit, gated, allow_incomparable, reported if shown else MEASURES)
    if len(a) == len(b) == 1:
        gate.run_pairs[a[0], b[0]] = None
    for runs in match_runs(a, b):
        gate.failures += _find_incomplete_runs(runs)
        for points in match_points(runs):
            gate.check_group(points)
    reasons = [reason for pair in gate.run_pairs for reason in list_comparability_warnings(pair)]
    reasons += (change for changes in gate.changed_conditions.values() for change in changes)
    if any(run.has_rehearsal for pair in gate.run_pairs for run in pair):
        reasons.append("mockers replaced the engines in a rehearsal")
    if not gate.matches:
        reasons.append("no valid point of A matches one of B")
    if not gate.has_checked:
        gate.failures.append("no matched point has a metric to check")
    for side, side_runs in (("A", a), ("B", b)):
        if any(run.has_mocker for run in side_runs):
            gate.warnings.append(f"{side} has results of mockers, which do not describe a real engine")
    return RunComparison(
        comparable=not reasons,
        warnings=[f"A and B may not be comparable: {reason}" for reason in dict.fromkeys(reasons)] + gate.warnings,
        points=gate.matches,
        unmatched=gate.unmatched,
        pairs=[
            RunPair(a=old.id, b=new.id, name=old.name, differences=find_differences((old, new)))
            for old, new in gate.run_pairs
        ],
        failures=[] if limit is None else list(dict.fromkeys(gate.failures)),
    )


@dataclass
class _RegressionGate:
    limit: float | None
    gated: Collection[str]
    allow_incomparable: bool
    reported: dict[str, ReportMeasure]
    matches: list[MatchedPoint] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    run_pairs: dict[tuple[BenchmarkRun, BenchmarkRun], None] = field(default_factory=dict)
    changed_conditions: dict[tuple[BenchmarkRun, BenchmarkRun], list[str]] = field(default_factory=dict)
    has_checked: bool = False

    def check_group(self, group: PointGroup) -> None:
        label = group.format_label()
        a, b = _select_current(group.a), _select_current(group.b)
        if mismatch := _find_group_mismatch(a, b) or _find_pair_mismatch(a[-1], b[-1]):
            self.unmatched.append(f"{label} {mismatch}")
            if not all(map(_is_search_trial, (*a, *b))):
                self.failures.append(self.unmatched[-1])
            return
        old, new = a[-1], b[-1]
        self.run_pairs[old.run, new.run] = None
        for pair in (*((each.run, new.run) for each in a), *((old.run, each.run) for each in b)):
            self._check_conditions(pair, group.run_name)
        gated = self._select_gated_measures(old, new)
        changes = self._compute_changes(old, new, gated)
        failures = list(self._find_failures(old, new, gated, changes))
        self.warnings += (
            f"{label}: {MEASURES[key].title} changed by {change.percent:+.1f}%, which passes as noise"
            for key, change in changes.items()
            if key in gated and key in MEASURES and self._passes_as_noise(gated[key], change)
        )
        self.failures += (f"{label}: {failure}" for failure in failures)
        if len(a) > 1 or len(b) > 1:
            self.warnings.append(f"{label} has {len(a)} results in A and {len(b)} in B; the latest are shown")
            if not failures and (failure := next(self._check_reruns(a, b), None)):
                self.failures.append(f"{label} is ambiguous: {failure}. Keep one run of it on each side")
        if (cached := changes.get(CACHED.key)) and abs(cached.a - cached.b) > _MAX_CACHED_SHARE_GAP:
            self.warnings.append(f"{label}: {cached.a:.0%} of A's prompt tokens were cached, and {cached.b:.0%} of B's")
        if changes:
            self.matches.append(
                MatchedPoint(
                    name=group.run_name,
                    point=group.point_name or ", ".join(group.qualifiers),
                    isl=old.point.isl,
                    osl=old.point.osl,
                    concurrency=old.point.concurrency,
                    mocker=old.point.mocker,
                    changes=changes,
                )
            )

    def _check_conditions(self, pair: tuple[BenchmarkRun, BenchmarkRun], run_name: str) -> None:
        if pair in self.changed_conditions:
            return
        self.changed_conditions[pair] = changes = find_changed_conditions(*pair)
        if changes and not self.allow_incomparable:
            self.failures.append(
                f"{run_name or 'B'} is not comparable: {'; '.join(changes)}. "
                "If that is intended, add --allow-incomparable"
            )

    def _passes_as_noise(self, measure: ReportMeasure, change: MeasureChange) -> bool:
        """Whether only the confidence intervals keep `change` from being a regression."""
        return bool(change.within_noise) and _exceeds_limit(measure, change.percent, self.limit)

    def _select_gated_measures(self, old: RunMeasurement, new: RunMeasurement) -> dict[str, ReportMeasure]:
        return {measure.key: measure for measure in self._list_gated_measures(old, new)}

    def _list_gated_measures(self, old: RunMeasurement, new: RunMeasurement) -> list[ReportMeasure]:
        a, b = old.point, new.point
        measures = [MEASURES[key] for key in self.gated or DEFAULT_GATED_KEYS]
        if not self.gated and (get_request_rate(old) or "fixed_schedule" in a.metrics):
            # The arrivals fix the throughput, so a slower prefill or a longer queue shows only in latency.
            measures.append(MEASURES["p50_e2el_ms"])
        if PER_GPU in measures and not (a.metrics.get("gpus") and b.metrics.get("gpus")):
            measures[measures.index(PER_GPU)] = OUTPUT
        if PER_GPU in measures or OUTPUT in measures:
            measures.append(BEST_CONCURRENCY)
        if "score" not in a.metrics and "score" not in b.metrics:
            return measures
        # `score` is the weakest task's, so it would hide a loss in any other.
        tasks = [
            key
            for key in a.metrics | b.metrics
            if key.startswith("score_") and any(each.metrics.get(key) != SCORE.get_value(each) for each in (a, b))
        ]
        if SCORE in measures:
            measures += (
                ReportMeasure(key, f"Score of {key.removeprefix('score_')}", key, SCORE.spec, True) for key in tasks
            )
        return measures

    def _compute_changes(
        self, a: RunMeasurement, b: RunMeasurement, gated: dict[str, ReportMeasure]
    ) -> dict[str, MeasureChange]:
        def compute_for_measures(measures: dict[str, ReportMeasure]) -> dict[str, MeasureChange]:
            return {
                key: change
                for key, measure in (measures | gated).items()
                if measure.metric in a.point.metrics
                and (change := _compute_change(measure, a.point, b.point, self.limit if key in gated else None))
            }

        # An empty result must mean that the points have no metric in common.
        return compute_for_measures(self.reported) or compute_for_measures(MEASURES)

    def _find_failures(
        self, a: RunMeasurement, b: RunMeasurement, gated: dict[str, ReportMeasure], changes: dict[str, MeasureChange]
    ) -> Iterator[str]:
        if not changes:
            yield "A and B have no metric in common"
        for measure in gated.values():
            if change := changes.get(measure.key):
                self.has_checked = True
                if change.regression:
                    yield f"{measure.title} changed by {change.percent:+.1f}%"
            elif measure.get_value(a.point) is not None or measure.get_value(b.point) is not None:
                yield f"{measure.title} was not measured in {'A' if measure.get_value(a.point) is None else 'B'}"
        # The latencies are those of the requests that completed, so dropping slow ones would improve them.
        share_a, share_b = _compute_failed_share(a.point), _compute_failed_share(b.point)
        if self.limit is not None and 100 * (share_b - share_a) > self.limit + _ROUNDING_TOLERANCE:
            yield f"{share_b:.1%} of the requests failed in B, and {share_a:.1%} in A"

    def _check_reruns(self, a: Sequence[RunMeasurement], b: Sequence[RunMeasurement]) -> Iterator[str]:
        """Several valid results of a point pass only if it does not matter which of them are compared."""
        shared = {_identify_result(each) for each in a} & {_identify_result(each) for each in b}
        only_a, only_b = ([each for each in side if _identify_result(each) not in shared] for side in (a, b))
        if not only_a and not only_b:
            return
        a, b = only_a or a, only_b or b
        pairs = [*((old, b[-1]) for old in a), *((a[-1], new) for new in b)]
        for measure in self._list_gated_measures(a[-1], b[-1]):
            pairs.append((_sort_worst_first(a, measure)[-1], _sort_worst_first(b, measure)[0]))
        for old, new in pairs:
            sources = f"from {old.run.id} to {new.run.id}"
            if mismatch := _find_pair_mismatch(old, new):
                yield f"{sources}, it {mismatch}"
            gated = self._select_gated_measures(old, new)
            changes = self._compute_changes(old, new, gated)
            yield from (f"{sources}, {each}" for each in self._find_failures(old, new, gated, changes))


def _compute_change(
    measure: ReportMeasure, a: PointResult, b: PointResult, limit: float | None
) -> MeasureChange | None:
    old, new = measure.get_value(a), measure.get_value(b)
    if old is None or new is None:
        return None
    percent = 100 * (new - old) / old if old else None
    within_noise = None
    if (old_margin := measure.get_margin(a)) is not None and (new_margin := measure.get_margin(b)) is not None:
        is_small = abs(percent or 0) <= (limit or 0) + max(limit or 0, _MIN_NOISE_PERCENT) + _ROUNDING_TOLERANCE
        within_noise = (limit is None or is_small) and abs(new - old) <= math.hypot(old_margin, new_margin)
    regression = limit is not None and _exceeds_limit(measure, percent, limit) and not within_noise
    return MeasureChange(a=old, b=new, percent=percent, within_noise=within_noise, regression=regression)


def _exceeds_limit(measure: ReportMeasure, percent: float | None, limit: float | None) -> bool:
    loss = (percent or 0) * (-1 if measure.higher_is_better else 1)
    return limit is not None and loss > limit + _ROUNDING_TOLERANCE


def _compute_failed_share(point: PointResult) -> float:
    failed = point.metrics.get("failed", 0)
    return failed / (failed + point.metrics.get("completed", 0)) if failed else 0.0


def _sort_worst_first(measurements: Sequence[RunMeasurement], measure: ReportMeasure) -> list[RunMeasurement]:
    return sorted(
        measurements, key=lambda each: measure.get_value(each.point) or 0, reverse=not measure.higher_is_better
    )


def _identify_result(measurement: RunMeasurement) -> tuple[object, ...]:
    """Equal for a copy of a result, and for one that a resumed job has inherited."""
    return measurement.point.verdict, *(measure.get_value(measurement.point) for measure in MEASURES.values())


def _select_current(measurements: Sequence[RunMeasurement]) -> list[RunMeasurement]:
    """Sort oldest first, dropping duplicates and invalid measurements that a valid rerun has replaced."""
    if len(measurements) < 2:
        return list(measurements)
    ordered = sorted(measurements, key=lambda each: (each.point.ended_at, repr(_identify_result(each))))
    last_valid_at = max((each.point.ended_at for each in ordered if each.point.verdict == "valid"), default=0)
    current = (each for each in ordered if each.point.verdict == "valid" or not 0 < each.point.ended_at < last_valid_at)
    return list({(_identify_result(each), each.point.mocker): each for each in current}.values())


def _is_search_trial(measurement: RunMeasurement) -> bool:
    """A search tries other concurrencies in each run and overloads some, so only its result must match."""
    point = measurement.point
    return (
        not point.required
        and point.concurrency is not None
        and any(BEST_CONCURRENCY.metric in other.metrics for other in measurement.run.points)
    )


def _find_incomplete_runs(group: RunGroup) -> Iterator[str]:
    """A run that lacks points fails the gate, unless a complete run of the same variant came after it."""
    for side, runs in (("A", group.a), ("B", group.b)):
        complete = [run for run in runs if run.points and run.is_complete]
        last_complete_at = max((run.created_at for run in complete), default=0)
        for run in runs:
            if run not in complete and not 0 < run.created_at < last_complete_at:
                yield f"{run.name} ({run.id}) {'is incomplete' if run.points else 'has no results'} in {side}"


def _find_group_mismatch(a: Sequence[RunMeasurement], b: Sequence[RunMeasurement]) -> str | None:
    if not a or not b:
        return f"is only in {'A' if a else 'B'}"
    for side, measurements in (("B", b), ("A", a)):
        for each in measurements:
            if each.point.verdict != "valid":
                return f"is {each.point.verdict} in {side}: {'; '.join(each.point.reasons)}"
    return None


def _find_pair_mismatch(a: RunMeasurement, b: RunMeasurement) -> str | None:
    if a.point.rehearsal != b.point.rehearsal:
        return "is a rehearsal on one side only"
    if a.point.mocker != b.point.mocker:
        return f"was measured on a mocker in {'A' if a.point.mocker else 'B'} only"
    if OUTPUT.metric not in a.point.metrics:
        return None
    workloads = [each.run.facts.get("workload") for each in (a, b)]
    if all(workloads) and workloads[0] != workloads[1]:
        return f"has the {workloads[0]} workload in A and the {workloads[1]} workload in B"
    if not (_has_known_load(a) and _has_known_load(b)):
        return "is ambiguous: its result gives neither a concurrency nor a request rate"
    for name, label_a, label_b in (("input", a.point.isl, b.point.isl), ("output", a.point.osl, b.point.osl)):
        length_a, length_b = _compute_mean_length(a.point, name), _compute_mean_length(b.point, name)
        if label_a and label_b and label_a != label_b:
            length_a, length_b = label_a, label_b
        elif not (length_a and length_b):
            continue
        else:
            slack = _TEMPLATE_TOKENS if name == "input" and label_a and label_b else 0
            if max(length_a, length_b) <= _MAX_LENGTH_RATIO * min(length_a, length_b) + slack:
                continue
        return f"has {name}s of {length_a:,.0f} tokens in A and of {length_b:,.0f} in B"
    return None


def _has_known_load(measurement: RunMeasurement) -> bool:
    point, facts = measurement.point, measurement.run.facts
    return bool(
        point.concurrency
        or get_request_rate(measurement)
        or "fixed_schedule" in point.metrics
        or facts.get("recipe.benchmark.type") == "mooncake-router"
    )


def _compute_mean_length(point: PointResult, name: str) -> float | None:
    total, completed = point.metrics.get(f"total_{name}_tokens"), point.metrics.get("completed")
    return total / completed if total and completed else None
