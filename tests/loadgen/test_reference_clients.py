"""The load generator compared with the real sa-bench and aiperf, on one server, and our verdicts on their files.

SLURMSERVE_SA_BENCH names srt-slurm's `scripts/sa-bench` directory, SLURMSERVE_SA_BENCH_PYTHON an interpreter
that has its dependencies, and SLURMSERVE_AIPERF the `aiperf` program.
"""

import json
import shlex
import subprocess

import pytest

from tests.support.benchmark_context import build_command_point, create_local_context
from tests.support.reference_clients import (
    build_aiperf_argv,
    build_sa_bench_argv,
    read_aiperf_summary,
    require_variable,
)

pytestmark = pytest.mark.opt_in

SHAPE = {"isl": 512, "osl": 32, "concurrency": 4, "requests": 16}
OPTIONS = [part for name, value in SHAPE.items() for part in (f"--{name}", value)]


@pytest.fixture
def sa_bench(server, tokenizer_dir):
    peer = require_variable("SLURMSERVE_SA_BENCH_PYTHON"), require_variable("SLURMSERVE_SA_BENCH")
    return lambda result, *extra: build_sa_bench_argv(
        *peer, server.url, tokenizer_dir, **SHAPE, result=result, extra=extra
    )


@pytest.fixture
def aiperf(server, tokenizer_dir):
    program = require_variable("SLURMSERVE_AIPERF")
    return lambda directory, *extra: build_aiperf_argv(
        program, server.url, tokenizer_dir, **SHAPE, directory=directory, extra=extra
    )


@pytest.mark.parametrize("dataset", [False, True])
def test_requests_and_metrics_are_sa_benchs(bench, server, sa_bench, tmp_path, dataset):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(f'{{"prompt": "{"row " * row}", "max_tokens": {row + 9}}}\n' for row in range(1, 40)))
    server.ttft_s, server.gap_s = 0.3, 0.02
    extra = ("--dataset-name", "custom", "--dataset-path", rows) if dataset else ()
    subprocess.run(sa_bench(tmp_path / "theirs.json", *extra), check=True, capture_output=True)
    reference_bodies = [each.body for each in server.requests]
    server.requests.clear()
    bench(server.url, *OPTIONS, "--output", tmp_path, *(("--dataset", rows) if dataset else ()))

    def sort_bodies(bodies):
        trial, *measured = bodies
        # Our trial is shorter and salted, and is otherwise the same.
        return [trial | {"prompt": "", "max_tokens": 0}, *sorted(measured, key=lambda body: body["prompt"])]

    assert sort_bodies(each.body for each in server.requests) == sort_bodies(reference_bodies)
    reference, actual = (
        json.loads((tmp_path / name).read_text()) for name in ("theirs.json", "results_concurrency_4.json")
    )
    assert reference.keys() <= actual.keys()
    for key, value in reference.items():
        if type(value) is float and not key.startswith(("std", "p99")):
            assert actual[key] == pytest.approx(value, rel=0.1), key
        elif type(value) is not float and key not in ("date", "ttfts", "itls") and not key.endswith("_time"):
            assert actual[key] == value, key


def test_metrics_are_aiperfs(bench, server, aiperf, tmp_path):
    server.ttft_s, server.gap_s = 0.3, 0.02
    subprocess.run(aiperf(tmp_path), check=True, capture_output=True)
    (actual,) = bench(server.url, *OPTIONS, "--range-ratio", 1)
    reference = read_aiperf_summary(tmp_path)
    for key, reference_key in {
        "mean_ttft_ms": "time_to_first_token",
        "mean_tpot_ms": "inter_token_latency",
        "mean_e2el_ms": "request_latency",
        "output_throughput": "output_token_throughput",
    }.items():
        assert actual[key] == pytest.approx(reference[reference_key]["avg"], rel=0.1), key


@pytest.mark.parametrize("fault", [None, "http-500", "error-event"])
@pytest.mark.parametrize("client", ["sa_bench", "aiperf"])
async def test_results_of_reference_clients_are_validated(request, server, tmp_path, client, fault):
    server.fault = lambda number: fault if number == 7 else None
    argv = request.getfixturevalue(client)
    argv = (
        argv(tmp_path / "logs/isl_512_osl_32.json")
        if client == "sa_bench"
        else argv("art", "--warmup-request-count", "2")
    )
    (result,) = await create_local_context(tmp_path, [build_command_point(shlex.join(map(str, argv)))]).run_benchmark()
    assert result.verdict == ("invalid" if fault else "valid"), result
    assert all("1 of 16" in reason for reason in result.reasons)
    assert result.metrics["median_ttft_ms"] > 0
