"""The measures that tables, plots and comparisons show, each derived from a point's metrics."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from orchestrator.model.errors import UsageError
from orchestrator.model.results import PointResult

PRICE_KEY = "price_per_gpu_hour"


@dataclass(frozen=True, eq=False)
class ReportMeasure:
    key: str
    title: str
    metric: str
    spec: str = ",.1f"
    higher_is_better: bool = False
    derive: Callable[[float, Mapping[str, float]], float] | None = None

    def get_value(self, point: PointResult) -> float | None:
        if (value := point.metrics.get(self.metric)) is None:
            return None
        try:
            value = self.derive(value, point.metrics) if self.derive else value
        except KeyError, ZeroDivisionError:
            return None
        return value if math.isfinite(value) else None

    def get_score(self, point: PointResult) -> float | None:
        """Return the value with the sign that makes a higher one better."""
        value = self.get_value(point)
        return value if value is None or self.higher_is_better else -value

    def get_margin(self, point: PointResult) -> float | None:
        """Return the half-width of the 95% confidence interval, or None if the point was not repeated."""
        margin = point.metrics.get(f"ci95_{self.metric}")
        if margin is None or not (value := self.get_value(point)):
            return None
        return value * margin / point.metrics[self.metric]

    def format_value(self, point: PointResult) -> str:
        value, margin = self.get_value(point), self.get_margin(point)
        if value is None:
            return ""
        return format(value, self.spec) + (f" ±{margin:{self.spec}}" if margin else "")


def _divide_by_gpu_count(value: float, metrics: Mapping[str, float]) -> float:
    return value / metrics["gpus"]


def _compute_cost(tokens_per_s: float, metrics: Mapping[str, float]) -> float:
    return metrics[PRICE_KEY] * metrics["gpus"] / (tokens_per_s * 3600) * 1e6


PER_GPU = ReportMeasure("output_per_gpu", "Output tok/s/GPU", "output_throughput", ",.1f", True, _divide_by_gpu_count)
TOTAL_PER_GPU = ReportMeasure(
    "total_per_gpu", "Total tok/s/GPU", "total_token_throughput", ",.1f", True, _divide_by_gpu_count
)
PER_USER = ReportMeasure("output_per_user", "Tok/s/user", "median_tpot_ms", ",.1f", True, lambda ms, _: 1000 / ms)
OUTPUT = ReportMeasure("output_throughput", "Output tok/s", "output_throughput", ",.0f", True)
ENERGY = ReportMeasure("joules_per_token", "J/token", "joules_per_token", ".3f")
COST = ReportMeasure("cost_per_million_tokens", "Cost/M tokens", "output_throughput", ",.3f", False, _compute_cost)
SCORE = ReportMeasure("score", "Score", "score", ".4f", True)
BEST_CONCURRENCY = ReportMeasure("best_concurrency", "Best concurrency", "best_concurrency", ",.0f", True)
CACHED = ReportMeasure("cached_share", "Cached", "cached_share", ".0%", True)
LATENCIES = {
    name: tuple(
        ReportMeasure(f"{label}_{name}_ms", f"{name.upper()} {label} ms", f"{statistic}_{name}_ms")
        for label, statistic in (("p50", "median"), ("p90", "p90"), ("p99", "p99"))
    )
    for name in ("ttft", "tpot", "itl", "e2el")
}
MEASURES = {
    measure.key: measure
    for measure in (
        *(PER_GPU, TOTAL_PER_GPU, PER_USER, OUTPUT),
        *(measure for percentiles in LATENCIES.values() for measure in percentiles),
        *(CACHED, ENERGY, SCORE, COST),
    )
}


def get_measure(key: str) -> ReportMeasure:
    """Raises UsageError for an unknown `key`. Letter case is ignored."""
    if measure := MEASURES.get(key.lower()):
        return measure
    raise UsageError(f"there is no measure {key!r}", hint=f"The measures are {', '.join(MEASURES)}.")
