import pytest

from orchestrator.loadgen.concurrency_search import ConcurrencySearch, list_missed_goals
from orchestrator.model.policy import ConcurrencySearchPolicy


@pytest.mark.parametrize(("precision", "max_concurrency"), [(2.0, 4096), (2.0, 128), (1.25, 3000)])
def test_a_search_finds_what_the_grid_would_in_at_most_half_its_points(precision, max_concurrency):
    start = ConcurrencySearch.from_goal(ConcurrencySearchPolicy(precision=precision, max_concurrency=max_concurrency))
    for limit in (0, *start.untried, 100):
        search, points = start, 0
        while search.next_concurrency:
            search, points = search.narrow_range(meets_goal=search.next_concurrency <= limit), points + 1
        assert search.best == max((each for each in start.untried if each <= limit), default=None)
        assert points <= len(start.untried) / 2
        assert bool(search.get_outcome().reasons) == (limit == 0)


@pytest.mark.parametrize(("failed", "answered"), [(3, True), (0, False)])
def test_only_overload_lets_an_invalid_trial_bound_a_search(failed, answered):
    goal = ConcurrencySearchPolicy(max_concurrency=2)
    search = (
        ConcurrencySearch.from_goal(goal)
        .narrow_range(meets_goal=True)
        .record_trial(goal, ["it is invalid"], {"failed": failed})
    )
    assert (search.best, not search.get_outcome().reasons) == (1, answered)


def test_a_search_needs_measured_goals_and_a_reached_concurrency():
    goal = ConcurrencySearchPolicy(min_tokens_per_user_s=50, max_concurrency=2)
    start = ConcurrencySearch.from_goal(goal).narrow_range(meets_goal=True)
    unmeasured = start.record_trial(goal, [], {"peak_concurrency": 2})
    assert unmeasured.best_concurrency is None
    assert "median_tpot_ms could not be measured" in unmeasured.get_outcome().reasons[0]
    assert start.record_trial(goal, [], {"peak_concurrency": 1, "median_tpot_ms": 1}).best_concurrency == 1
    assert start.record_trial(goal, [], {"peak_concurrency": 2, "median_tpot_ms": 1}).best_concurrency == 2


def test_every_goal_is_checked():
    goal = ConcurrencySearchPolicy(max_p99_ttft_ms=2000, max_p99_itl_ms=50, min_tokens_per_user_s=50)
    assert list_missed_goals(goal, {"p99_ttft_ms": 2000, "p99_itl_ms": 50, "median_tpot_ms": 20}) == []
    assert len(list_missed_goals(goal, {"p99_ttft_ms": 2001, "p99_itl_ms": 51, "median_tpot_ms": 21})) == 3
