import asyncio
import contextlib
import json
import os
import re

import pytest

from orchestrator.model.load import LoadSpec, SlowDownSpec
from orchestrator.model.plan import BenchmarkPoint, ContainerMount, ContainerSpec
from orchestrator.model.policy import ConcurrencySearchPolicy
from orchestrator.model.records import replace
from orchestrator.model.results import PointResult
from orchestrator.supervisor.benchmark.benchmark_runner import BenchmarkRunner
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.deployment.metrics_scraper import ServerCounters
from tests.support.benchmark_context import create_local_context
from tests.support.timed_server import run_timed_server
from tests.support.wait import wait_until_async

RESULT_DIRECTORY = "sa-bench_isl_64_osl_4"


@pytest.fixture
def server():
    with run_timed_server() as server:
        yield server


@pytest.fixture
def context(tmp_path, server, tokenizer_dir):
    def create_context(*concurrencies, load=None, **settings):
        base = LoadSpec(concurrency=0, requests=0, isl=64, osl=4, tokenizer=str(tokenizer_dir))
        points = [
            BenchmarkPoint(
                name=f"c{each}",
                isl=64,
                osl=4,
                concurrency=each,
                load=replace(base, concurrency=each, requests=3 * each, warmup_requests=each, **(load or {})),
                result_file=f"{RESULT_DIRECTORY}/results_concurrency_{each}_gpus_2.json",
            )
            for each in concurrencies
        ]
        return create_local_context(tmp_path, points, url=server.url, **settings)

    return create_context


def list_collected_results(context):
    return sorted(path.name for path in context.log_directory.rglob("results_concurrency_*.json"))


async def test_only_valid_points_are_collected_each_with_its_provenance(context, server):
    # Point c1 is requests 0 to 4, counting its trial.
    server.fault = lambda number: "error-event" if number == 12 else None
    context = context(1, 2, 8, params={"env": {"HF_TOKEN": "planted-secret"}})
    context.spec = replace(context.spec, provenance={"recipe": {"note": "planted-secret"}})
    context.results.append(PointResult(point="c8", verdict="valid"))

    _, good, bad = await context.run_benchmark()

    assert (good.verdict, good.metrics["completed"], good.metrics["gpus"]) == ("valid", 3, 2)
    assert (bad.verdict, bad.metrics["failed"]) == ("invalid", 1)
    assert list_collected_results(context) == ["results_concurrency_1_gpus_2.json"]
    assert json.loads((context.log_directory / bad.file).read_text())["verdict"] == "invalid"
    provenance = json.loads((context.log_directory / good.file).read_text())["provenance"]
    assert (provenance["nodes"], provenance["model_revision"], provenance["load"]["seed"]) == (["n01"], "abc", 0)
    assert provenance["recipe"] == {"note": "<redacted>"}
    rollup = json.loads((context.log_directory / "benchmark-rollup.json").read_text())
    assert [(run["concurrency"], run["completed_requests"]) for run in rollup["runs"]] == [(1, 3)]
    assert [kind for kind, _, _ in context.spans] == ["warm-up", "measuring"] * 2
    assert "concurrency 2: 5 of 6 requests" in (context.log_directory / "benchmark.out").read_text()
    assert not list(context.log_directory.glob(".*"))


async def test_prompts_are_generated_before_the_deployment_is_ready(context, server, tmp_path):
    async with BenchmarkRunner(context(1, 2)):
        await wait_until_async(lambda: len(list(tmp_path.glob("cache/prompts/*.script"))) == 4)
    assert not server.requests


async def test_prefetching_runs_during_bring_up_and_ignores_errors_of_later_jobs(context, tmp_path):
    def list_cached_files():
        return {path: path.stat().st_ino for path in tmp_path.glob("cache/prompts/*")}

    (tmp_path / "rows.jsonl").write_text('{"prompt": "from the file", "max_tokens": 2}')
    owner, longer = context(1), context(2, load={"isl": 96}, repeats=2)
    with_dataset = context(1, load={"workload": "dataset", "dataset_path": "rows.jsonl"})
    faulty = [context(1, load=load) for load in ({"isl": 8}, {"workload": "dataset", "dataset_path": "none"})]
    async with BenchmarkRunner(owner) as runner:
        for attached in (*faulty, longer, with_dataset):
            runner.prefetch_prompts(attached.spec)
        await wait_until_async(lambda: len(list(tmp_path.glob("cache/prompts/*.script"))) == 2 + 4 + 2)
        await runner.run_points()
    prefetched = list_cached_files()

    results = [*owner.results, *await longer.run_benchmark(), *await with_dataset.run_benchmark()]

    assert [result.verdict for result in results] == ["valid"] * 3
    assert list_cached_files() == prefetched


async def test_prefetching_stops_before_any_traffic(context, server, tmp_path):
    def try_open_fifo():
        with contextlib.suppress(OSError):
            return os.open(tmp_path / "endless", os.O_WRONLY | os.O_NONBLOCK)

    def is_unread():
        with contextlib.suppress(BrokenPipeError):
            return not os.write(pipe, b"\n")
        return True

    os.mkfifo(tmp_path / "endless")
    owner = context(1, search=ConcurrencySearchPolicy(max_p99_ttft_ms=60000, max_concurrency=16))
    async with BenchmarkRunner(owner) as runner:
        runner.prefetch_prompts(context(1, load={"workload": "dataset", "dataset_path": "endless"}).spec)
        pipe = await wait_until_async(try_open_fifo)
        await runner.run_points()
        await wait_until_async(is_unread)
    os.close(pipe)
    assert owner.results[-1].concurrency == 16
    assert not list(tmp_path.glob("cache/prompts/*.part"))


@pytest.mark.parametrize(("flush_urls", "trials"), [(None, 3), (("http://flush",), 3), ((), 1)])
async def test_each_point_has_a_trial_unless_nothing_caches_its_prompt(context, server, flush_urls, trials):
    context = context(1, 2, 4)
    workers = tuple(replace(worker, flush_urls=flush_urls) for worker in context.plan.workers)
    context.plan = replace(context.plan, workers=workers)
    await context.run_benchmark()
    assert len(server.requests) == 4 * (1 + 2 + 4) + trials


@pytest.mark.parametrize(("flush_urls", "varied"), [(None, [0, 3, 6]), ((), [0, 0, 0])])
async def test_later_points_vary_a_data_set_unless_nothing_caches(context, tmp_path, flush_urls, varied):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"prompt": "{row}", "max_tokens": 2}}\n' for row in range(9)))
    context = context(1, 1, 2, load={"workload": "dataset", "dataset_path": "rows.jsonl"})
    context.plan = replace(context.plan, workers=(replace(context.plan.workers[0], flush_urls=flush_urls),))
    assert [result.metrics["varied_prompts"] for result in await context.run_benchmark()] == varied


async def test_a_refused_trial_is_all_that_a_point_sends(context, server):
    server.fault = lambda number: "http-500"
    context = context(1, 2)
    context.plan = replace(context.plan, workers=(replace(context.plan.workers[0], flush_urls=()),))
    results = await context.run_benchmark()
    assert ["the trial request failed" in result.reasons[0] for result in results] == [True, True]
    assert len(server.requests) == 2


async def test_a_prompt_generation_error_ends_the_bring_up(context):
    with pytest.raises(AttemptError, match="no room beside the chat template"):
        async with BenchmarkRunner(context(1, load={"isl": 8})):
            await asyncio.Event().wait()


async def test_a_restart_or_a_bypassed_prefill_invalidates_a_point(context, server):
    context = context(1, roles=("prefill", "decode"))
    context.disturbances = ("decode-0 restarted",)
    context.get_counters = lambda: ServerCounters(prefill_requests=min(3, len(server.requests)))
    (result,) = await context.run_benchmark()
    assert result.reasons == ("decode-0 restarted", "prefill was bypassed: its workers saw 1 of 3 requests")
    assert list_collected_results(context) == []


@pytest.mark.parametrize(
    ("reused", "hits", "verdict"), [(True, 95, "invalid"), (True, 5, "valid"), (False, 95, "valid")]
)
async def test_the_engines_counters_give_the_cached_share_that_replies_lack(context, server, reused, hits, verdict):
    context = context(4, load={"isl": 1024})
    context.is_reused = reused
    context.get_counters = lambda: ServerCounters(
        prompt_tokens=100 * len(server.requests), cached_tokens=hits * len(server.requests)
    )
    (result,) = await context.run_benchmark()
    assert (result.verdict, result.metrics["cached_share"]) == (verdict, hits / 100)


async def test_a_hung_point_times_out_and_the_finished_one_is_kept(context, server):
    context = context(1, 2)
    server.fault = lambda number: "hang" if number > 4 else None
    async with BenchmarkRunner(context) as runner:
        running = asyncio.create_task(runner.run_points())
        await wait_until_async(lambda: len(server.requests) > 5)
        running.cancel()
        await asyncio.wait([running])
    assert list_collected_results(context) == ["results_concurrency_1_gpus_2.json"]

    context.plan = replace(context.plan, policy=replace(context.plan.policy, point_deadline_s=0.3))
    with pytest.raises(AttemptError, match=r"c2 did not finish within 0\.3 s"):
        await context.run_benchmark()


async def test_a_load_generator_exit_is_reported(context):
    context = context(1)
    context.spec = replace(context.spec, site=replace(context.spec.site, python="false"))
    with pytest.raises(AttemptError, match="load generator exited with status 1"):
        await context.run_benchmark()


async def test_a_client_whose_stdout_is_labelled_times_out(context, tmp_path):
    wrapper = tmp_path / "python"
    wrapper.write_text("""#!/bin/sh\necho '0: {"type":"HeartbeatEvent"}'\nexec cat 3>&1 >/dev/null\n""")
    wrapper.chmod(0o755)
    context = context(1, stall_s=3)
    context.spec = replace(context.spec, site=replace(context.spec.site, python=str(wrapper)))
    with pytest.raises(AttemptError, match=r'no message for 3 s during the warm-up.*0: {"type"'):
        await context.run_benchmark(min_generator_timeout_s=0)


async def test_a_client_that_blocks_on_its_data_set_times_out(context, tmp_path):
    os.mkfifo(tmp_path / "blocking")
    context = context(1, load={"workload": "dataset", "dataset_path": "blocking"}, stall_s=3)
    # The client's thread stays blocked until this descriptor is closed.
    with open(os.open(tmp_path / "blocking", os.O_RDWR), "wb") as pipe:
        async with BenchmarkRunner(context, min_generator_timeout_s=0) as runner:
            with pytest.raises(AttemptError, match="no message for 3 s during the warm-up"):
                await runner.run_points()
            pipe.close()


async def test_a_custom_tokenizer_that_hangs_times_out(context, tmp_path):
    (tmp_path / "hanging.py").write_text("import signal; signal.pause()")
    env = {"PYTHONPATH": str(tmp_path)}
    context = context(1, load={"custom_tokenizer": "hanging.Tokenizer"}, params={"env": env}, silence_s=1)
    with pytest.raises(AttemptError, match="did not load within 1 s"):
        await context.run_benchmark()


async def test_a_search_records_its_trials_and_its_answer(context, server):
    def choose_fault(number):
        return "http-500" if context.current.point in ("c1-c8", "c1-c16") else None

    server.fault = choose_fault
    context = context(1, search=ConcurrencySearchPolicy(max_p99_ttft_ms=60000, max_concurrency=16), repeats=2)
    *trials, answer = await context.run_benchmark()
    assert [(each.concurrency, each.verdict, each.required) for each in trials] == [
        (4, "valid", False),
        (8, "invalid", False),
    ]
    assert (answer.point, answer.verdict, answer.concurrency) == ("c1", "valid", 4)
    assert list_collected_results(context) == ["results_concurrency_4_gpus_2.json"]
    assert trials[0].metrics["completed"] == 12
    assert trials[0].metrics["ci95_output_throughput"] > 0


async def test_decode_is_slowed_for_the_measured_pass_only(context, server):
    slow = SlowDownSpec(urls=(server.url,), sleep_s=0.5, wait_s=600)
    (result,) = await context(1, load={"slow_down": slow}).run_benchmark()
    sent = [each.body.get("forward_sleep_time", "request") for each in server.requests]
    assert (result.verdict, sent) == ("valid", [*["request"] * 2, 0.5, *["request"] * 3, None])


async def test_a_deepseek_v4_name_runs_the_engines_own_encoding(context, server, tmp_path):
    package = tmp_path / "engine/sglang/srt/entrypoints/openai"
    package.mkdir(parents=True)
    (package / "encoding_dsv4.py").write_text(
        "print('engines talk while they load')\n"
        "def encode_messages(messages, thinking_mode, reasoning_effort):\n"
        "    return f\"<user>{messages[1]['content']}<{thinking_mode}>\"\n"
    )
    load = {"custom_tokenizer": "sa_bench_tokenizers.sglang_deepseek_v4.SGLangDeepseekV4Tokenizer"}
    env = {"PYTHONPATH": str(tmp_path / "engine"), "SGLANG_DEFAULT_THINKING": "1"}
    first, same, other = (
        context(1, load=load, params={"env": env | change}) for change in ({}, {}, {"SGLANG_DEFAULT_THINKING": "0"})
    )
    same.chat_frames = other.chat_frames = first.chat_frames

    async def collect_frames(context):
        server.requests.clear()
        await context.run_benchmark()
        return {tuple(re.findall("^<user>|<thinking>$|<chat>$", each.body["prompt"])) for each in server.requests}

    assert await collect_frames(first) == {("<user>", "<thinking>")}
    assert await collect_frames(other) == {("<user>", "<chat>")}
    # A later job on the same deployment does not ask the engine again.
    (package / "encoding_dsv4.py").unlink()
    assert await collect_frames(same) == {("<user>", "<thinking>")}
    with pytest.raises(AttemptError, match="does not work in the engine's image"):
        await context(1, load={"custom_tokenizer": "absent.Tokenizer"}).run_benchmark()


async def test_a_data_set_is_found_through_the_containers_mounts(context, server, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "from the file", "max_tokens": 2}')
    context = context(1, load={"workload": "dataset", "dataset_path": "/data/rows.jsonl"})
    container = ContainerSpec(image="engine", mounts=(ContainerMount(source=str(tmp_path), target="/data"),))
    context.plan = replace(context.plan, benchmark=replace(context.plan.benchmark, container=container))
    await context.run_benchmark()
    assert server.requests[-1].body["prompt"] == "from the file"
