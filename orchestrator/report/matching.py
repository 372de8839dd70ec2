"""Decides which points of two sets of runs are measurements of the same thing.

A run is identified by its name, or else by its settings. A point is identified within its run by its load:
concurrency, lengths and request rate. Neither depends on whether it came from a job or from files.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from orchestrator.model.records import replace
from orchestrator.model.results import PointResult
from orchestrator.report.runs import BenchmarkRun

# Where a job ran and which points it listed do not make it another variant.
_SETTING_KEY = re.compile(r"bench\.|recipe\.(?!slurm\.|sbatch_directives\.|benchmark\.concurrenc)")
_MAX_SETTINGS_IN_LABEL = 2
# sa-bench puts the GPU count in a file's name, and other clients the time of the run.
_INCIDENTAL_PATH_PART = re.compile(r"_gpus_\d+.*|20\d\d-?\d\d-?\d\d[-_T]\d\d[-:]?\d\d[-:]?\d\d")


class RunMeasurement(Struct, frozen=True, eq=False):
    run: BenchmarkRun
    point: PointResult


class RunGroup(Struct, frozen=True, kw_only=True):
    """The runs of one variant on each side. Either side may be empty, or hold reruns."""

    name: str
    """Empty when each side has only one variant."""
    a: Sequence[BenchmarkRun]
    b: Sequence[BenchmarkRun]


class PointGroup(Struct, frozen=True, kw_only=True):
    """The measurements of one point on each side. Either side may be empty, or hold reruns."""

    run_name: str
    point_name: str
    """Empty for a point that its load identifies."""
    qualifiers: tuple[str, ...] = ()
    """Labels that distinguish it from points with the same names and load."""
    a: Sequence[RunMeasurement]
    b: Sequence[RunMeasurement]

    def format_label(self) -> str:
        point = (self.a or self.b)[0].point
        lengths = f"{point.isl}/{point.osl}" if point.isl and point.osl else ""
        concurrency = f"at concurrency {point.concurrency}" if point.concurrency else ""
        name = self.point_name or f"{lengths} {concurrency}".strip() or point.point
        qualifiers = f"({', '.join(self.qualifiers)})" if self.qualifiers else ""
        return " ".join(filter(None, (self.run_name, name, qualifiers)))


def match_runs(a: Sequence[BenchmarkRun], b: Sequence[BenchmarkRun]) -> list[RunGroup]:
    """Every run is in exactly one group."""
    named_a, named_b = _group_by(a, lambda run: run.name), _group_by(b, lambda run: run.name)
    if len(named_a) == len(named_b) == 1 or _is_split_by_point(named_a, named_b):
        return [RunGroup(name="", a=a, b=b)]
    counterparts = {name: name for name in named_a if name in named_b}
    if len(counterparts) < min(len(named_a), len(named_b)):
        keys = sorted({*_find_varying_settings(a), *_find_varying_settings(b)})
        names_a, names_b = _index_by_settings(named_a, keys), _index_by_settings(named_b, keys)
        counterparts |= {
            name: names_b[settings]
            for settings, name in names_a.items()
            if settings in names_b and name not in named_b and names_b[settings] not in named_a
        }
    groups = [
        RunGroup(name=name, a=runs, b=named_b.pop(counterparts[name]) if name in counterparts else ())
        for name, runs in named_a.items()
    ]
    groups += [RunGroup(name=name, a=(), b=runs) for name, runs in named_b.items()]
    return sorted(groups, key=lambda group: group.name)


def match_points(runs: RunGroup) -> list[PointGroup]:
    """Every point of the runs is in exactly one group."""
    a, b = (_group_by(_list_measurements(side), _get_base_key) for side in (runs.a, runs.b))
    groups = [
        PointGroup(run_name=runs.name, point_name=key[0], a=a.get(key, ()), b=b.get(key, ()))
        for key in sorted(a.keys() | b.keys())
    ]
    for split_group in (_split_by_lengths, _split_by_rate, _split_by_settings, _split_by_file):
        groups = [part for group in groups for part in split_group(group)]
    return groups


def get_request_rate(measurement: RunMeasurement) -> float | None:
    """None when it is unlimited. A job's points do not record it, so the recipe gives it."""
    if "request_rate" in measurement.point.metrics:
        return measurement.point.metrics["request_rate"]
    try:
        rate = float(measurement.run.facts.get("recipe.benchmark.req_rate", "inf"))
    except ValueError:
        return None
    return rate if math.isfinite(rate) else None


def _group_by[T, K: Hashable](items: Iterable[T], get_key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return dict(groups)


def _list_measurements(runs: Iterable[BenchmarkRun]) -> Iterator[RunMeasurement]:
    return (RunMeasurement(run, point) for run in runs for point in run.points)


def _get_base_key(measurement: RunMeasurement) -> tuple[str, int]:
    """Return (name, 0) for a point that no load identifies, otherwise ("", concurrency)."""
    point, metrics = measurement.point, measurement.point.metrics
    if "best_concurrency" in metrics:
        return "search", 0
    if "score" in metrics and any(name.startswith("score_") for name in metrics):
        return "lm-eval", 0
    is_prefix_ratio = measurement.run.facts.get("recipe.benchmark.type") == "router"
    if "score" in metrics or is_prefix_ratio or not (point.concurrency or "output_throughput" in metrics):
        return point.point.removeprefix(f"{point.parent}-"), 0
    return "", point.concurrency or 0


def _is_split_by_point(a: Mapping[str, list[BenchmarkRun]], b: Mapping[str, list[BenchmarkRun]]) -> bool:
    """Whether one side is a single variant, and the other has one job for each of its points."""
    if min(len(a), len(b)) != 1 or not a.keys().isdisjoint(b):
        return False
    measurements = _list_measurements(run for runs in max(a, b, key=len).values() for run in runs)
    keys = [(_get_base_key(each), each.point.isl, each.point.osl) for each in measurements]
    return len(set(keys)) == len(keys)


def _find_varying_settings(runs: Sequence[BenchmarkRun]) -> set[str]:
    counts = Counter(item for run in runs for item in run.facts.items())
    return {key for (key, _), count in counts.items() if count < len(runs) and _SETTING_KEY.match(key)}


def _get_settings(run: BenchmarkRun, keys: Sequence[str]) -> tuple[str | None, ...]:
    return tuple(map(run.facts.get, keys))


def _index_by_settings(named: Mapping[str, list[BenchmarkRun]], keys: Sequence[str]) -> dict[Hashable, str]:
    """Return the names by their values for `keys`, without the names that share their values."""
    names = _group_by(named, lambda name: frozenset(_get_settings(run, keys) for run in named[name]))
    return {settings: same[0] for settings, same in names.items() if len(same) == 1}


def _split_group[K: Hashable](
    group: PointGroup, get_key: Callable[[RunMeasurement], K], describe_key: Callable[[K], Sequence[str]]
) -> list[PointGroup]:
    keys = dict.fromkeys(map(get_key, (*group.a, *group.b)))
    if len(keys) == 1 and not describe_key(*keys):
        return [group]
    a, b = _group_by(group.a, get_key), _group_by(group.b, get_key)
    return [
        replace(group, a=a.get(key, ()), b=b.get(key, ()), qualifiers=(*group.qualifiers, *describe_key(key)))
        for key in keys
    ]


def _has_lengths(measurements: Iterable[RunMeasurement]) -> bool:
    return all(each.point.isl and each.point.osl for each in measurements)


def _split_by_lengths(group: PointGroup) -> list[PointGroup]:
    """Where only one side lacks ISL and OSL, the comparison checks the measured lengths instead."""
    if group.point_name or (group.a and group.b and _has_lengths(group.a) != _has_lengths(group.b)):
        return [group]
    return _split_group(group, lambda each: (each.point.isl, each.point.osl), lambda _: ())


def _split_by_rate(group: PointGroup) -> list[PointGroup]:
    if group.point_name:
        return [group]
    return _split_group(group, get_request_rate, lambda rate: [f"{rate:g} requests/s"] if rate else [])


def _split_by_settings(group: PointGroup) -> list[PointGroup]:
    """Runs that share a name are different variants, and not reruns, when their settings differ."""
    if len(group.a) < 2 and len(group.b) < 2:
        return [group]
    sides = ([each.run for each in side] for side in (group.a, group.b))
    keys = sorted({key for runs in sides for key in _find_varying_settings(runs)})

    def describe_settings(values: tuple[str | None, ...]) -> list[str]:
        settings = zip(keys[:_MAX_SETTINGS_IN_LABEL], values, strict=False)
        return [f"{key.removeprefix('recipe.')}={value or 'unset'}" for key, value in settings]

    return _split_group(group, lambda each: _get_settings(each.run, keys), describe_settings)


def _split_by_file(group: PointGroup) -> list[PointGroup]:
    """Results that one run has for one load are different points, which only their paths distinguish."""
    if len({each.run for each in group.a}) == len(group.a) and len({each.run for each in group.b}) == len(group.b):
        return [group]
    return _split_group(
        group, lambda each: _INCIDENTAL_PATH_PART.sub("", each.point.file or each.point.point), lambda file: [file]
    )
