"""Finds the indexes at which a sequence of measurements moves beyond its own scatter.

Each value is compared with those since the last step by a t-test, so a short baseline needs a larger change.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean

from orchestrator.model.history import ShiftKind

MIN_BASELINE_COUNT = 5
_MAX_BASELINE_COUNT = 20
# A longer window detects a smaller step.
_WINDOW_SIZES = (2, 3, 5, 8)
# The probability of a false alarm in one test, shared among the points of a run.
_SIGNIFICANCE = 0.001
_NEIGHBOR_SIGNIFICANCE_FACTOR = 10
_MIN_RELATIVE_CHANGE = 0.01


@dataclass(frozen=True)
class DetectedShift:
    index: int
    previous_index: int
    """The last value of the baseline, which excludes outliers."""
    kind: ShiftKind
    before: float
    after: float
    noise: float
    """The relative standard deviation of the baseline."""

    @property
    def relative_change(self) -> float:
        return (self.after - self.before) / (abs(self.before) or 1.0)


@dataclass(frozen=True)
class ShiftAnalysis:
    shifts: list[DetectedShift]
    noise: float | None
    """The latest relative standard deviation. None if no value could be tested."""


class _BaselineStatistics:
    """The mean of the values since the last step, and their relative variance pooled with that before the step."""

    def __init__(self, values: Sequence[float], earlier: _BaselineStatistics | None) -> None:
        self.count = len(values)
        self.mean = sum(values) / self.count
        self.scale = abs(self.mean) or 1.0
        squared_error = (math.dist(values, [self.mean] * self.count) / self.scale) ** 2
        self.degrees = self.count - 1
        if earlier:
            earlier_degrees = min(earlier.degrees, _MAX_BASELINE_COUNT - self.count)
            squared_error += earlier.noise**2 * earlier_degrees
            self.degrees += earlier_degrees
        self.noise: float = math.sqrt(squared_error / self.degrees)

    def is_exceeded_by(self, window: Sequence[float], margin: float, significance: float) -> bool:
        mean = sum(window) / len(window)
        if abs(mean - self.mean) <= max(margin, _MIN_RELATIVE_CHANGE * self.scale):
            return False
        if not self._is_significant(window, significance):
            return False
        # One outlier must not make a step of its neighbors, so they have to show the change without it.
        neighbors = sorted(window, key=lambda value: abs(value - self.mean))[:-1]
        return all(abs(value - mean) < abs(value - self.mean) for value in window) and (
            not neighbors or self._is_significant(neighbors, _NEIGHBOR_SIGNIFICANCE_FACTOR * significance)
        )

    def _is_significant(self, window: Sequence[float], significance: float) -> bool:
        standard_error = self.noise * self.scale * math.sqrt(1 / self.count + 1 / len(window))
        change = abs(sum(window) / len(window) - self.mean)
        return change > _compute_t_quantile(self.degrees, significance) * standard_error


def detect_shifts(values: Sequence[float], margins: Sequence[float], *, point_count: int = 1) -> ShiftAnalysis:
    """`margins` holds each value's confidence interval from repeats, or 0. A change must exceed those too.

    `point_count` is the number of sequences that are tested together.
    """
    if len(values) <= MIN_BASELINE_COUNT:
        return ShiftAnalysis([], None)
    significance = _SIGNIFICANCE / point_count
    shifts, indexes = _select_first_baseline(values, margins, significance)
    earlier: _BaselineStatistics | None = None
    accepted, previous_index = [values[index] for index in indexes], indexes[-1]
    for index in range(previous_index + 1, len(values)):
        baseline = _BaselineStatistics(accepted[-_MAX_BASELINE_COUNT:], earlier)
        margin = math.hypot(margins[previous_index], margins[index])
        windows = (values[index : index + size] for size in (*_WINDOW_SIZES, 1) if index + size <= len(values))
        if window := next((each for each in windows if baseline.is_exceeded_by(each, margin, significance)), None):
            kind: ShiftKind = "step" if len(window) > 1 else "unconfirmed" if index == len(values) - 1 else "outlier"
            shifts.append(DetectedShift(index, previous_index, kind, baseline.mean, fmean(window), baseline.noise))
            if kind != "step":
                continue
            earlier, accepted = baseline, []
        accepted.append(values[index])
        previous_index = index
    return ShiftAnalysis(shifts, _BaselineStatistics(accepted[-_MAX_BASELINE_COUNT:], earlier).noise)


def _select_first_baseline(
    values: Sequence[float], margins: Sequence[float], significance: float
) -> tuple[list[DetectedShift], list[int]]:
    """Return the shift among the first values, if there is one, and the indexes of a baseline without it.

    Too few values precede such a shift, so later ones provide the noise.
    """
    for index in range(1, MIN_BASELINE_COUNT):
        margin = math.hypot(margins[index - 1], margins[index])
        indexes = list(range(index, index + MIN_BASELINE_COUNT))
        if indexes[-1] < len(values):
            baseline = _BaselineStatistics([values[each] for each in indexes], None)
            if baseline.is_exceeded_by(values[:index], margin, significance):
                return [
                    DetectedShift(index, index - 1, "step", fmean(values[:index]), baseline.mean, baseline.noise)
                ], indexes
        indexes = [each for each in range(MIN_BASELINE_COUNT + 1) if each != index]
        baseline = _BaselineStatistics([values[each] for each in indexes], None)
        if baseline.is_exceeded_by([values[index]], margin, significance):
            return [DetectedShift(index, index - 1, "outlier", baseline.mean, values[index], baseline.noise)], indexes
    return [], list(range(MIN_BASELINE_COUNT))


@cache
def _compute_t_quantile(degrees: int, significance: float) -> float:
    """Return the value that Student's |t| exceeds with probability `significance`."""
    # With t = sqrt(degrees) * tan(angle), the angle's density is proportional to cos(angle) ** (degrees - 1).
    low, high = 0.0, math.pi / 2
    total = _integrate_cosine_power(degrees - 1, high)
    for _ in range(40):
        angle = (low + high) / 2
        is_below = _integrate_cosine_power(degrees - 1, angle) < total * (1 - significance)
        low, high = (angle, high) if is_below else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _integrate_cosine_power(exponent: int, angle: float) -> float:
    """Return the integral of cos(x) ** exponent from 0 to `angle`."""
    if exponent < 2:
        return math.sin(angle) if exponent else angle
    lower_integral = _integrate_cosine_power(exponent - 2, angle)
    return (math.cos(angle) ** (exponent - 1) * math.sin(angle) + (exponent - 1) * lower_integral) / exponent
