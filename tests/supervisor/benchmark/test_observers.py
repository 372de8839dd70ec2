import gzip
import itertools
import json

import pytest

from orchestrator.model.records import replace
from orchestrator.supervisor.common.attempt_error import AttemptError
from tests.support.planning import DISAGGREGATED_ROLES
from tests.support.scripted_server import create_planned_context, serve_replies


async def test_metrics_are_saved_at_both_ends_and_in_between(tmp_path):
    count, series = itertools.count(), tmp_path / "logs/metrics/custom/series.jsonl.gz"
    benchmark = {"type": "custom", "command": f"until [ -s {series} ]; do sleep 0.02; done"}
    with serve_replies(lambda *_: (200, f"requests {next(count)}\n")) as (port, _):
        scraper = {"tachometer": {"collect_interval_ms": 200}}
        await create_planned_context(tmp_path, port, benchmark=benchmark, observability=scraper).run_benchmark()

    before, after = ((series.parent / f"agg-0.{end}.prom").read_text() for end in ("before", "after"))
    assert int(before.split()[1]) < int(after.split()[1])
    lines = map(json.loads, gzip.decompress(series.read_bytes()).splitlines())
    assert {line["step"] for line in lines} == {"agg-0", "frontend-0", "node-exporter.0", "process-exporter.0"}


def create_profiled_context(directory, port):
    steps = {"start_step": 10, "stop_step": 15}
    profiling = {"type": "torch", "prefill": steps, "decode": steps | {"start_step": 1}}
    benchmark = {"type": "custom", "command": "true"}
    context = create_planned_context(
        directory, port, engine="sglang", roles=DISAGGREGATED_ROLES, profiling=profiling, benchmark=benchmark
    )
    instruments = context.plan.benchmark.instruments
    instruments = replace(instruments, profiling=replace(instruments.profiling, report_timeout_s=0.1))
    context.plan = replace(context.plan, benchmark=replace(context.plan.benchmark, instruments=instruments))
    return context


async def test_profilers_fall_back_to_the_older_route_and_a_missing_trace_warns(tmp_path):
    with serve_replies(lambda path, _: (404, "") if "control" in path else (200, {"status": "ok"})) as (port, requests):
        context = create_profiled_context(tmp_path, port)
        (context.log_directory / "profiles/decode/w0").mkdir(parents=True)
        (context.log_directory / "profiles/decode/w0/TP-0.trace.json.gz").write_text("trace")
        [result] = await context.run_benchmark()

    starts = {body["output_dir"]: body for path, body in requests if path == "/engine/start_profile"}
    body = starts[f"{context.log_directory}/profiles/prefill/w0"]
    assert (len(starts), body["start_step"], body["num_steps"], body["activities"]) == (2, 10, 5, ["CPU", "GPU"])
    assert [path for path, _ in requests].count("/engine/stop_profile") == 2
    assert "torch profiler" in " ".join(result.notes)
    [warning] = [message for kind, message in context.events if kind == "warning"]
    assert "profiles/prefill/w0" in warning


async def test_a_profiler_that_does_not_start_ends_the_job(tmp_path):
    refusal = (200, {"status": "error", "message": "no profiler"})
    with serve_replies(lambda *_: refusal) as (port, _), pytest.raises(AttemptError, match="no profiler"):
        await create_profiled_context(tmp_path, port).run_benchmark()
