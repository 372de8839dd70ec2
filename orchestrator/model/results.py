"""The metrics and the validity of a benchmark point."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

PointVerdict = Literal["valid", "invalid", "unverified"]

_NUMBER_TYPES = frozenset({int, float})
_AVERAGE_KEYS = [(name, f"mean_{name}_ms", f"median_{name}_ms") for name in ("ttft", "tpot", "itl", "e2el")]
_LATENCY_METRIC = re.compile(r"(?:ci95_)?[a-z\d.]+_(ttft|tpot|itl|e2el)_ms")


@dataclass(frozen=True, kw_only=True, slots=True)
class PointResult:
    point: str
    verdict: PointVerdict
    reasons: tuple[str, ...] = ()
    """The reasons why the point is not valid."""
    notes: tuple[str, ...] = ()
    isl: int | None = None
    osl: int | None = None
    concurrency: int | None = None
    started_at: float = 0.0
    ended_at: float = 0.0
    warmup_s: float = 0.0
    measured_s: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    """The numeric sa-bench keys, and `gpus`, `failed`, `cached_share`, `joules_per_token`, `score`...

    A metric that could not be measured is absent.
    """
    file: str | None = None
    """The path of the full result, relative to the attempt's logs directory."""
    required: bool = True
    rehearsal: bool = False
    mocker: bool = False
    """A mocker served the point, as in every rehearsal, so its metrics are simulated."""
    parent: str | None = None
    """The planned point whose command wrote this result, if the command wrote several."""

    @property
    def planned_name(self) -> str:
        """The name that retries and `--resume` track. A command with several results is rerun as a whole."""
        return self.parent or self.point


def merge_results[T: PointResult](earlier: Iterable[T], later: Sequence[T]) -> tuple[T, ...]:
    """Append `later` to `earlier`, dropping all earlier results of the planned points that `later` covers."""
    replaced_names = {result.planned_name for result in later}
    return (*(result for result in earlier if result.planned_name not in replaced_names), *later)


def exclude_planned_points[T: PointResult](results: Sequence[T], rejected: Iterable[PointResult]) -> tuple[T, ...]:
    """Return `results` without every result that shares a planned point with one of `rejected`."""
    rejected_names = {result.planned_name for result in rejected}
    return tuple(result for result in results if result.planned_name not in rejected_names)


def count_expected_results(planned_count: int, results: Sequence[PointResult]) -> int:
    """Return `planned_count` plus the additional results of commands that wrote several."""
    return planned_count + len(results) - len({result.planned_name for result in results})


def select_measured_metrics(values: Mapping[str, Any]) -> dict[str, float]:
    """Keep the finite numbers, except the zeros that sa-bench's format stores for a latency without samples."""
    metrics = {name: value for name, value in values.items() if type(value) in _NUMBER_TYPES and math.isfinite(value)}
    return drop_unmeasured_latencies(metrics)


def drop_unmeasured_latencies(metrics: dict[str, float]) -> dict[str, float]:
    """Return `metrics` itself if every latency in it has samples."""
    unmeasured = {name for name, mean, median in _AVERAGE_KEYS if metrics.get(mean, metrics.get(median)) == 0}
    if not unmeasured:
        return metrics
    return {
        name: value
        for name, value in metrics.items()
        if not ((match := _LATENCY_METRIC.fullmatch(name)) and match[1] in unmeasured)
    }
