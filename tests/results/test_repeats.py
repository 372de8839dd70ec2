import math

import pytest

from orchestrator.results.repeats import aggregate_repeats


def test_intervals_use_students_t():
    assert aggregate_repeats([{"x": 1}, {"x": 2}, {"x": 3}]) == ({"x": 2}, {"x": pytest.approx(4.303 / math.sqrt(3))})
    _, widths = aggregate_repeats([{"x": value} for value in [-1, 1] * 10 + [0]])
    assert widths["x"] == pytest.approx(2.086 / math.sqrt(21), rel=1e-3)
