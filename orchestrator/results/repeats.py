"""Means and 95% confidence intervals over the repeats of a point."""

import math
import statistics
from collections.abc import Mapping, Sequence

from orchestrator.model.load import LoadSpec
from orchestrator.model.records import replace

# Student's t at 97.5%, for 1 to 10 degrees of freedom.
_T_QUANTILES = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
_TIME_SPAN_REDUCERS = {"benchmark_start_time_unix": min, "benchmark_end_time_unix": max}


def expand_repeats(load: LoadSpec, repeat_count: int) -> list[LoadSpec]:
    """Return `load` once per repeat, each with the next seed, since identical prompts would hit the cache."""
    return [replace(load, seed=(load.seed + repeat) % 2**32) for repeat in range(repeat_count)]


def _get_t_quantile(degrees: int) -> float:
    # Beyond the table, the first terms of the expansion around the normal quantile 1.96 are within 0.002.
    return _T_QUANTILES[degrees - 1] if degrees <= len(_T_QUANTILES) else 1.96 + 2.372 / degrees + 2.823 / degrees**2


def aggregate_repeats(runs: Sequence[Mapping[str, float]]) -> tuple[dict[str, float], dict[str, float]]:
    """Return the mean of each metric that all `runs` have, and the half-width of its confidence interval."""
    if len(runs) == 1:
        return dict(runs[0]), {}
    columns = {name: [run[name] for run in runs] for name in runs[0] if all(name in run for run in runs)}
    means = {name: _TIME_SPAN_REDUCERS.get(name, statistics.mean)(values) for name, values in columns.items()}
    scale = _get_t_quantile(len(runs) - 1) / math.sqrt(len(runs))
    return means, {
        name: scale * statistics.stdev(values) for name, values in columns.items() if name not in _TIME_SPAN_REDUCERS
    }
