"""Shift detection on seeded synthetic series. benchmarks/history_detection.py measures the rates in full."""

import random

import pytest

from orchestrator.report.history.shift_detection import _compute_t_quantile, detect_shifts


def generate_values(levels, seed=0, noise=0.01):
    generator = random.Random(seed)
    return [level * generator.gauss(1, noise) for level in levels]


def list_shifts(values, margin=0.0):
    return [(shift.index, shift.kind) for shift in detect_shifts(values, [margin] * len(values)).shifts]


@pytest.mark.parametrize(
    ("degrees", "significance", "expected"), [(1, 0.05, 12.706), (4, 0.001, 8.610), (19, 0.001, 3.883)]
)
def test_the_quantiles_are_those_of_a_t_table(degrees, significance, expected):
    assert _compute_t_quantile(degrees, significance) == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([100] * 20, []),
        ([100] * 10 + [85] * 10, [(10, "step")]),
        ([100] * 10 + [50] + [100] * 9, [(10, "outlier")]),
        ([100] * 2 + [70] * 8 + [60] * 5, [(2, "step"), (10, "step")]),
        ([100] * 2 + [50] + [100] * 7 + [90] * 5, [(2, "outlier"), (10, "step")]),
        ([100] * 10 + [85], [(10, "unconfirmed")]),
        ([100] * 8 + [85] * 4 + [100] * 8, [(8, "step"), (12, "step")]),
        ([100] * 8 + [50] + [100] * 4 + [110] * 7, [(8, "outlier"), (13, "step")]),
    ],
)
def test_a_step_is_told_from_an_outlier(levels, expected):
    assert list_shifts(generate_values(levels)) == expected


def test_too_few_runs_are_not_judged():
    analysis = detect_shifts([100, 100, 100, 100, 50], [0] * 5)
    assert (analysis.shifts, analysis.noise) == ([], None)


def test_a_change_within_the_scatter_or_the_intervals_is_no_shift():
    levels = [100] * 10 + [92] * 10
    assert list_shifts(generate_values(levels)) == [(10, "step")]
    assert list_shifts(generate_values(levels, noise=0.1)) == []
    assert list_shifts(generate_values(levels), margin=10) == []


def test_identical_values_and_zeros():
    assert list_shifts([100] * 6 + [100.5] * 3) == []
    assert list_shifts([0.9] * 6 + [0.0] * 3 + [0.9] * 2) == [(6, "step"), (9, "step")]


def test_false_steps_are_rare():
    series = (generate_values([100] * 30, seed, noise=0.02) for seed in range(300))
    assert sum(any(kind == "step" for _, kind in list_shifts(values)) for values in series) <= 15
