from itertools import islice

import pytest

from orchestrator.model.backoff import Backoff


@pytest.mark.parametrize(
    ("backoff", "expected_delays_s"),
    [
        (Backoff(1, factor=2, max_s=10), [1, 2, 4, 8, 10, 10]),
        (Backoff(0, 1, 1, factor=3), [0, 1, 1, 3, 9, 27]),
        (Backoff(20, factor=2, max_s=10), [10] * 6),
        (Backoff(0, 1, 5), [0, 1, 5]),
    ],
)
def test_each_iteration_yields_the_schedule_from_its_start(backoff, expected_delays_s):
    assert list(islice(backoff, 6)) == list(islice(backoff, 6)) == expected_delays_s


@pytest.mark.parametrize(
    ("backoff", "expected_delay_s"),
    [(Backoff(1, factor=2, max_s=30), 30), (Backoff(0, factor=2, max_s=30), 0), (Backoff(0, 1, 5), 5)],
)
def test_a_large_index_does_not_overflow(backoff, expected_delay_s):
    assert backoff.get_delay_s(1_000_000) == expected_delay_s
