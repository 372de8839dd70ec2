import asyncio
import json
import shlex

import pytest

from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.deployment.metrics_scraper import ServerCounters
from tests.support.benchmark_context import build_command_point, create_local_context
from tests.support.wait import wait_until_async

RESULT = "sa-bench_isl_100_osl_50/results_concurrency_3_gpus_8.json"
SA_BENCH = {
    "num_prompts": 3,
    "completed": 3,
    "total_output_tokens": 135,
    "output_throughput": 27.0,
    "max_concurrency": 3,
    "input_lens": [80, 90, 100],
    "output_lens": [40, 45, 50],
    "errors": ["", "", ""],
}
AIPERF = {
    "request_count": {"avg": 19},
    "output_token_throughput": {"avg": 300.0},
    "inter_token_latency": {"avg": 10.0, "p50": 9.0},
    "total_usage_prompt_tokens": {"avg": 1000},
    "total_usage_prompt_cache_read_tokens": {"avg": 750},
    "input_config": {"endpoint": {"extra": {"ignore_eos": True}}},
}
SUMMARY = "agentic/profile_export_aiperf.json"


def build_write_command(path, value):
    text = value if isinstance(value, str) else json.dumps(value)
    return f"mkdir -p $(dirname {path}); printf %s {shlex.quote(text)} > {path}; "


async def run_single_point(directory, script, *, counters=(), reader="custom", **settings):
    context = create_local_context(directory, [build_command_point(script, reader=reader)], **settings)
    if counters:
        context.get_counters = lambda: counters[bool((context.log_directory / "benchmark.out").exists())]
    (result,) = await context.run_benchmark()
    return result


async def test_a_good_result_stays_as_it_was_written_with_the_verdict_beside_it(tmp_path):
    result = await run_single_point(
        tmp_path, build_write_command(RESULT, SA_BENCH) + build_write_command("config.json", {"a": 1})
    )
    assert (result.verdict, result.file, result.concurrency) == ("valid", RESULT, 3)
    assert result.metrics["output_throughput"] == 27
    assert json.loads((tmp_path / "logs" / RESULT).read_text()) == SA_BENCH
    verdict_file = json.loads((tmp_path / "logs/points/custom.json").read_text())
    assert (verdict_file["result"]["verdict"], verdict_file["provenance"]["job"]) == ("valid", "j1")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (build_write_command(RESULT, SA_BENCH | {"completed": 2, "errors": ["", "Traceback\nReset", ""]}), "1 x Reset"),
        (build_write_command(RESULT, SA_BENCH | {"total_output_tokens": 0, "output_lens": []}), "no tokens"),
        (build_write_command(RESULT, SA_BENCH | {"output_lens": [40, 2, 50]}), "1 of 3 outputs were cut short"),
        (build_write_command(RESULT, '{"completed": 3, "total_out'), "is damaged"),
        (build_write_command(RESULT, SA_BENCH) + "exit 3", "status 3"),
        (build_write_command(SUMMARY, AIPERF | {"error_request_count": {"avg": 1}}), "1 of 20 requests failed"),
        (build_write_command(SUMMARY, AIPERF | {"was_cancelled": True}), "cancelled"),
        (build_write_command(SUMMARY, {}), "no tokens"),
    ],
    ids=range(8),
)
async def test_a_bad_result_is_invalid_and_renamed(tmp_path, script, reason):
    result = await run_single_point(tmp_path, script)
    assert result.verdict == "invalid"
    assert reason in " ".join(result.reasons)
    assert not [*tmp_path.rglob("results_concurrency_*"), *tmp_path.rglob("profile_export_aiperf.json")]
    assert (tmp_path / "logs" / result.file).exists()


async def test_aiperf_is_read_in_sa_benchs_keys_without_its_warm_up(tmp_path):
    script = build_write_command(SUMMARY, AIPERF | {"error_request_count": {"avg": 1}})
    script += build_write_command(
        "agentic/phases/warmup/profile_export_aiperf.json", {"error_request_count": {"avg": 9}}
    )
    result = await run_single_point(tmp_path, script, reader="aiperf", max_failed_share=0.05)
    assert (result.verdict, result.file) == ("valid", SUMMARY)
    assert {"failed": 1, "median_tpot_ms": 9, "cached_share": 0.75}.items() <= result.metrics.items()


@pytest.mark.parametrize(("counted", "verdict"), [(100, "valid"), (99, "invalid"), (None, "invalid")])
async def test_aiperfs_short_outputs_are_validated_by_the_servers_count(tmp_path, counted, verdict):
    values = {"output_sequence_length": 50, "osl_mismatch_diff_pct": -50, "usage_completion_tokens": counted}
    record = {"metrics": {name: {"value": value} for name, value in values.items()}}
    result = await run_single_point(
        tmp_path, build_write_command(SUMMARY, AIPERF) + build_write_command("agentic/profile_export.jsonl", record)
    )
    assert result.verdict == verdict


@pytest.mark.parametrize("reader", ["accuracy", "aiperf", "lm-eval", "sa-bench", "sglang-bench"])
async def test_each_reader_name_in_stored_plans_has_a_parser(tmp_path, reader):
    (reason,) = (await run_single_point(tmp_path, "true", reader=reader)).reasons
    assert reason.startswith("the command wrote no ")


async def test_with_nothing_to_read_a_command_is_never_valid(tmp_path):
    await run_single_point(tmp_path, build_write_command(RESULT, SA_BENCH))
    assert (await run_single_point(tmp_path, "true")).verdict == "unverified"
    assert (await run_single_point(tmp_path, "true", reader="sa-bench")).reasons == (
        "the command wrote no result file",
    )


@pytest.mark.parametrize(
    ("after", "verdict", "reason"),
    [
        ({}, "valid", ""),
        ({"failed": 2}, "invalid", "2 of 10 requests failed"),
        ({"output_tokens": 5}, "invalid", "no tokens"),
        ({"prefill_requests": 1}, "invalid", "prefill was bypassed"),
        ({"requests": 1}, "unverified", "no frontend counted"),
    ],
)
async def test_the_frontends_counters_validate_a_command_without_files(tmp_path, after, verdict, reason):
    before = ServerCounters(requests=1, failed=0, output_tokens=5, prefill_requests=1)
    after = ServerCounters(**{"requests": 11, "failed": 0, "output_tokens": 99, "prefill_requests": 11, **after})
    result = await run_single_point(tmp_path, "true", counters=(before, after), roles=("prefill", "decode"))
    assert result.verdict == verdict
    assert reason in " ".join(result.reasons)


async def test_what_an_interrupted_command_wrote_is_not_collected(tmp_path):
    context = create_local_context(
        tmp_path, [build_command_point(build_write_command(RESULT, SA_BENCH) + "touch written; exec sleep 600")]
    )
    running = asyncio.create_task(context.run_benchmark())
    await wait_until_async((context.log_directory / "written").exists)
    running.cancel()
    await asyncio.wait([running])
    assert not list(tmp_path.rglob("results_concurrency_*"))
    assert len(list(tmp_path.glob("logs/invalid/*"))) == 1


async def test_a_command_has_a_deadline(tmp_path):
    with pytest.raises(AttemptError) as raised:
        await run_single_point(tmp_path, "exec sleep 600", point_deadline_s=0.1)
    assert raised.value.cause.code == "point_deadline"
