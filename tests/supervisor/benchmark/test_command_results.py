"""A command that writes several results, or results that do not hold what they claim."""

import json
import math

import pytest

from orchestrator.model.results import count_expected_results, exclude_planned_points, merge_results
from orchestrator.supervisor.benchmark.point_outcomes import list_pending_points
from orchestrator.supervisor.deployment.metrics_scraper import ServerCounters
from tests.supervisor.benchmark.test_command_point import build_write_command
from tests.support.benchmark_context import build_command_point, create_local_context
from tests.support.outputs import build_aiperf_summary, build_result

SCORES = {"results": {"gsm8k": {"acc,none": 0.75}}, "configs": {}}


async def run_script(directory, files, *, suffix="", counters=()):
    script = "".join(build_write_command(name, content) for name, content in files.items()) + suffix
    context = create_local_context(directory, [build_command_point(script)])
    if counters:
        context.get_counters = lambda: counters[(context.log_directory / "benchmark.out").exists()]
    await context.run_benchmark()
    return context


def get_verdicts(context):
    return {point.point: point.verdict for point in context.results}


async def test_each_result_is_a_point_and_together_they_complete_the_command(tmp_path):
    files = {"z.json": build_result(1), "a.json": build_result(64), "eval/results_1.json": SCORES}
    context = await run_script(tmp_path, files)
    score, low, high = context.results
    assert [point.point for point in context.results] == ["custom-lm-eval", "custom-c1", "custom-c64"]
    assert (low.concurrency, low.file, high.concurrency, high.file) == (1, "z.json", 64, "a.json")
    assert low.metrics["output_throughput"] == build_result(1)["output_throughput"]
    assert score.metrics["score"] == 0.75 and "output_throughput" not in score.metrics
    assert all(point.verdict == "valid" and point.mocker for point in context.results)
    assert list_pending_points(context.plan, context.results) == []
    assert count_expected_results(1, context.results) == 3
    rollup = json.loads((context.log_directory / "benchmark-rollup.json").read_text())
    assert [run["concurrency"] for run in rollup["runs"]] == [1, 64]


@pytest.mark.parametrize(
    ("files", "expected_names"),
    [
        (
            {"a.json": build_result(8, isl=1024, osl=1024), "b.json": build_result(8, isl=512, osl=1024)},
            {"custom-isl512-osl1024-c8", "custom-isl1024-osl1024-c8"},
        ),
        (
            {"a.json": build_result(8, request_rate=2), "b.json": build_result(8, request_rate=math.inf)},
            {"custom-c8-rate2", "custom-c8"},
        ),
        ({"a/b.json": build_result(8), "a_b.json": build_result(8, base_ms=9)}, {"custom-a_b", "custom-a_b~2"}),
        ({"all.jsonl": f"{json.dumps(build_result(2))}\n{json.dumps(build_result(4))}\n"}, {"custom-c2", "custom-c4"}),
        ({"a.json": build_result(8, duration=1.25), "copy/a.json": build_result(8, duration=1.25)}, {"custom"}),
        ({"warmup/a.json": build_result(1), "a.json": build_result(8), "earlier_a.json": build_result(4)}, {"custom"}),
        (
            {"mine.json": build_aiperf_summary(4), "x/profile_export_aiperf.json": build_aiperf_summary(8)},
            {"custom-c4", "custom-c8"},
        ),
        ({"a.json": "\ufeff" + json.dumps(build_result(8)), "settings.json": "{a: 1} // no result"}, {"custom"}),
    ],
    ids=["lengths", "rates", "same load", "lines", "copy", "warm-up", "aiperf", "BOM"],
)
async def test_points_are_named_by_the_labels_that_differ(tmp_path, files, expected_names):
    context = await run_script(tmp_path, files)
    assert get_verdicts(context) == dict.fromkeys(expected_names, "valid")
    assert {path.stem for path in context.log_directory.glob("points/*")} == expected_names


@pytest.mark.parametrize(
    ("failed_count", "suffix", "expected_verdict"), [(1, "", "valid"), (2, "", "invalid"), (1, "exit 3", "invalid")]
)
async def test_only_a_fault_of_the_whole_command_invalidates_all_its_results(
    tmp_path, failed_count, suffix, expected_verdict
):
    counters = (ServerCounters(requests=0, failed=0), ServerCounters(requests=84, failed=failed_count))
    files = {"low.json": build_result(1), "high.json": build_result(64, failed=1)}
    context = await run_script(tmp_path, files, suffix=suffix, counters=counters)
    assert get_verdicts(context) == {"custom-c1": expected_verdict, "custom-c64": "invalid"}
    assert all((context.log_directory / point.file).exists() for point in context.results)
    assert not (context.log_directory / "high.json").exists()
    assert (context.log_directory / "low.json").exists() == (expected_verdict == "valid")


async def test_a_retry_runs_the_whole_command_and_replaces_all_of_its_points(tmp_path):
    (tmp_path / "1").mkdir(), (tmp_path / "2").mkdir()
    first = await run_script(tmp_path / "1", {"a.json": build_result(1), "b.json": build_result(64, failed=1)})
    kept = exclude_planned_points(first.results, (point for point in first.results if point.reasons))
    assert [point.name for point in list_pending_points(first.plan, kept)] == ["custom"]
    second = await run_script(tmp_path / "2", {"a.json": build_result(1)})
    assert merge_results(first.results, second.results) == tuple(second.results)


@pytest.mark.parametrize(
    ("name", "content", "expected_reason"),
    [
        ("b.json", build_result(8, failed=19, request_rate=math.inf), "19 of 20 requests failed"),
        ("b.json", build_result(8, median_tpot_ms=math.nan), "median_tpot_ms is nan"),
        ("b.json", build_result(8, completed=math.inf), "completed is inf"),
        ("b.json", build_result(8, completed=None), "b.json is damaged"),
        ("b.json", json.dumps(build_result(8))[:100], "b.json is damaged"),
        ("b.json", "", "it is empty"),
        ("other/result.json", "Traceback", "result.json is damaged"),
        ("b.json", build_result(16, max_concurrency=64), "has only 20 prompts"),
        ("b.json", build_result(8, median_tpot_ms=0.002), "20 of 20 replies were not streamed"),
        ("b.json", build_result(16, max_concurrent_requests=3), "at most 3 requests were in flight"),
        ("b.json", build_result(8, random_input_len=8192), "inputs averaged 1,024 tokens"),
        ("osl_4096/b.json", build_result(8, output_lens=[]), "outputs averaged 1,024 tokens"),
        ("osl_256/b.json", build_result(8), "the label says OSL 256"),
        ("b.json", build_aiperf_summary(8, is_complete=False), "incomplete"),
        ("b.json", build_aiperf_summary(8, effective_concurrency={"max": 2}), "at most 2 requests"),
        ("b.json", build_aiperf_summary(8, total_usage_prompt_tokens={"avg": 80}), "the label says ISL 1024"),
        ("b.json", build_aiperf_summary(8, inter_token_latency={"avg": math.inf}), "is inf"),
        ("eval/results_1.json", json.dumps(SCORES)[:30], "results_1.json is damaged"),
        ("eval/results_1.json", json.dumps(SCORES).replace("0.75", "NaN"), "the score of gsm8k is nan"),
        ("accuracy/gpqa.json", {"score": math.nan}, "its score is nan"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 45 else "",
)
async def test_a_result_that_cannot_be_trusted_is_an_invalid_point_beside_a_good_one(
    tmp_path, name, content, expected_reason
):
    context = await run_script(tmp_path, {"a.json": build_result(1), name: content})
    invalid, valid = sorted(context.results, key=lambda point: point.verdict)
    assert (invalid.verdict, valid.verdict, valid.file) == ("invalid", "valid", "a.json")
    assert expected_reason in " ".join(invalid.reasons)


async def test_a_latency_without_samples_is_absent(tmp_path):
    unmeasured = {"mean_tpot_ms": 0.0, "median_tpot_ms": 0.0, "p99_tpot_ms": 0.0, "p99_itl_ms": None}
    [point] = (await run_script(tmp_path, {"a.json": build_result(8, total_output_tokens=20, **unmeasured)})).results
    assert point.verdict == "valid" and "median_ttft_ms" in point.metrics
    assert point.metrics.keys().isdisjoint(unmeasured)


async def test_a_commands_own_rollup_is_kept(tmp_path):
    context = await run_script(tmp_path, {"a.json": build_result(8), "benchmark-rollup.json": {"runs": ["mine"]}})
    assert json.loads((context.log_directory / "benchmark-rollup.json").read_text()) == {"runs": ["mine"]}
