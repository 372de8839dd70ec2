import pytest

from orchestrator.model.errors import UsageError
from orchestrator.model.results import PointResult
from orchestrator.report.charts import build_report
from orchestrator.report.frontier_view import build_frontier_view
from orchestrator.report.goals import parse_goal
from orchestrator.report.measures import MEASURES, PER_GPU
from orchestrator.report.runs import BenchmarkRun


def create_run(name, throughput, ttft_ms, *, metrics=None, **fields):
    latency = {"p99_ttft_ms": ttft_ms} if ttft_ms else {}
    metrics = {"output_throughput": throughput, "gpus": 1, "median_tpot_ms": 10, **latency, **(metrics or {})}
    point = PointResult(**{"point": "c8", "verdict": "valid", "concurrency": 8, "metrics": metrics} | fields)
    return BenchmarkRun(id=name, name=name, points=(point,), facts={"recipe.benchmark.type": "sa-bench"})


def build_charts(runs, *goals, x="output_per_user"):
    return build_frontier_view(build_report(runs, PER_GPU, MEASURES[x]), [parse_goal(text) for text in goals]).charts


def test_the_best_point_is_valid_and_has_measured_its_goal():
    runs = [
        create_run("invalid", 900, 10, verdict="invalid"),
        create_run("unmeasured", 800, None),
        create_run("too slow", 700, 201),
        create_run("at the limit", 600, 200),
        create_run("quick", 500, 20),
    ]
    [chart] = build_charts(runs, " P99_TTFT_MS <= 2e2 ")
    assert (chart.best.name, chart.caveats) == ("at the limit", [])
    assert [point.meets_goal for point in chart.points] == [False, False, False, True, True]


def test_the_frontier_of_a_latency_axis_prefers_lower_values():
    runs = [create_run("large", 700, 300), create_run("dominated", 400, 200), create_run("quick", 500, 20)]
    [chart] = build_charts(runs, x="p99_ttft_ms")
    assert [point.name for point in chart.points if point.on_frontier] == ["large", "quick"]


@pytest.mark.parametrize(
    ("goals", "expected_text"),
    [
        (["p99_ttft_ms<=5"], "the closest has 20.0"),
        (["joules_per_token<=5"], "it was not measured"),
        (["p99_ttft_ms<=50", "output_throughput>=600"], "together"),
    ],
)
def test_an_unmet_goal_is_explained(goals, expected_text):
    [chart] = build_charts([create_run("large", 700, 300), create_run("quick", 500, 20)], *goals)
    assert chart.best is None and expected_text in chart.summary


def test_intervals_qualify_the_best_point():
    margins = {"ci95_output_throughput": 20, "ci95_p99_ttft_ms": 15}
    runs = [create_run(name, value, 190, metrics=margins) for name, value in (("a", 700), ("b", 680), ("c", 600))]
    [chart] = build_charts(runs, "p99_ttft_ms<=200")
    assert "190.0 ±15.0, crosses" in chart.caveats[0] and chart.caveats[1] == "Within noise of the best: b."


def test_a_mocker_is_never_best_beside_a_real_engine():
    real, simulated = build_charts([create_run("real", 100, 10), create_run("mocker", 900, 10, mocker=True)])
    assert (real.best.name, simulated.best) == ("real", None)


@pytest.mark.parametrize("text", ["", "p99_ttft_ms", "p99_ttft_ms=5", "p99_ttft_ms<=nan", "latency<=5", "score>=1e999"])
def test_a_malformed_goal_is_refused(text):
    with pytest.raises(UsageError):
        parse_goal(text)
