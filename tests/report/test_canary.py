"""Which points make up a canary, and which of their losses count."""

import pytest

from orchestrator.model.results import PointResult
from orchestrator.report.canary import PlannedRun, find_regressions, list_candidates, select_canary
from orchestrator.report.runs import BenchmarkRun


def create_point(concurrency, *, duration_s=10.0, tpot_ms=10.0, verdict="valid", **metrics):
    metrics = {"output_throughput": 1000 * concurrency / tpot_ms, "gpus": 8, "completed": 16} | metrics
    metrics |= {"median_tpot_ms": tpot_ms, "mean_tpot_ms": tpot_ms}
    load = {"isl": 128, "osl": 128, "concurrency": concurrency}
    times = {"started_at": 1.0, "ended_at": 1.0 + duration_s}
    return PointResult(point=f"c{concurrency}", verdict=verdict, metrics=metrics, **load, **times)


def create_run(name, *points, **facts):
    return BenchmarkRun(id=name, name=name, points=points, facts=facts)


def test_each_family_contributes_its_cheapest_low_and_high_concurrency():
    durations = {"small": 1, "large": 2, "other": 3}
    baseline = [
        create_run(name, *(create_point(n, duration_s=n * factor) for n in (1, 4, 16, 64)))
        for name, factor in durations.items()
    ]
    planned = [
        PlannedRun(run=create_run(name, *map(create_point, (64, 16, 4, 2))), family=name == "other", gpu_count=8)
        for name in durations
    ]

    selected = select_canary(list_candidates(planned, baseline))

    assert [(each.planned.run.name, each.point, each.gpu_s) for each in selected] == [
        ("small", "c4", 32),
        ("small", "c64", 512),
        ("other", "c4", 96),
        ("other", "c64", 1536),
    ]


@pytest.mark.parametrize(
    ("tpot_ms", "std_tpot_ms", "is_regression"),
    [(10.4, 0, False), (10.8, 0, True), (10.8, 2, False), (12, 8, True), (5, 0, False)],
)
def test_a_loss_counts_beyond_the_limit_and_beyond_noise(tpot_ms, std_tpot_ms, is_regression):
    baseline = create_run("a", create_point(4, std_tpot_ms=std_tpot_ms), create_point(8))
    run = create_run("a", create_point(4, tpot_ms=tpot_ms, std_tpot_ms=std_tpot_ms))

    assert bool(find_regressions([baseline], run, 5)) == is_regression


def test_a_point_that_cannot_be_compared_does_not_pass():
    run = create_run("a", create_point(4), gpu_type="b200")

    assert "no valid result" in find_regressions([create_run("a", create_point(4, verdict="invalid"))], run, 5)[0]
    assert not find_regressions([create_run("a", create_point(8))], run, 5, is_complete=False)
    assert "GPU type" in find_regressions([create_run("a", create_point(4), gpu_type="h100")], run, 5)[0]
