"""A point of `slurmserve bench` measures what its label says, or is invalid."""

import json
import shutil
from itertools import repeat

import pytest

from orchestrator.host.paths import get_home_directory
from tests.support.scripted_server import create_planned_context


@pytest.fixture
def server(server, count_tokens):
    server.count_tokens = count_tokens
    return server


def write_dataset(path, row_count):
    rows = ({"prompt": f"{row}: " + "text " * 400, "max_tokens": 2} for row in range(row_count))
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("workload", ["random", "dataset", "chat dataset"])
def test_no_warm_up_point_repeat_or_run_caches_a_measured_prompt(bench, server, tmp_path, workload):
    server.cache = "prefix"
    options = ["--isl", 1024, "--requests", 8, "--warmup-requests", 8, "--concurrency", "2,4", "--repeats", 2]
    if workload != "random":
        endpoint = "chat" if workload == "chat dataset" else "completions"
        options += ["--dataset", write_dataset(tmp_path / "rows.jsonl", 10), "--endpoint", endpoint]
    first, second = bench(server.url, *options), bench(server.url, *options)
    assert all(point["cached_share"] < 0.05 for point in first + second)
    assert first[0]["repeats"][0]["varied_prompts"] == 0
    assert [point["varied_prompts"] for point in second] == [8, 8]
    # No point had to be measured twice.
    assert len(server.requests) == 2 * 2 * 2 * (1 + 8 + 8)


@pytest.mark.parametrize("cache", ["prefix", "silent"])
def test_prompts_that_another_client_has_cached_are_measured_again(bench, server, cache):
    server.cache, server.ttft_s = cache, 1.0 if cache == "silent" else 0.0
    options = ("--isl", 1024, "--requests", 4)
    (first,) = bench(server.url, *options)
    shutil.rmtree(get_home_directory() / "sent-prompts")
    (second,) = bench(server.url, *options)
    assert (first["varied_prompts"], second["varied_prompts"]) == (0, 4)
    assert "measured again" in second["notes"][0]
    *earlier, last = (each.body["prompt"] for each in server.requests)
    assert not any(prompt.startswith(last[:200]) for prompt in earlier)


def test_cached_tokens_are_ignored_if_a_new_prompt_is_reported_cached(bench, server):
    server.cache = "all"
    (point,) = bench(server.url, "--isl", 1024, "--requests", 4)
    assert "even a new prompt" in point["notes"][0]
    assert point["cached_share"] is None


@pytest.mark.parametrize(
    ("options", "limit", "reason"),
    [
        ((), 16, "counted 16 tokens for a prompt of"),
        (("--endpoint", "chat"), 128, "counted 128 tokens for a prompt of"),
        (("--agentic", "--prefix-tokens", 0, "--turns", 2, "--think-time-s", 0), 300, "session grew by"),
    ],
)
def test_truncated_prompts_make_a_point_invalid(bench, server, count_tokens, options, limit, reason):
    server.count_tokens = lambda text: min(limit, count_tokens(text))
    assert reason in bench(server.url, "--requests", 4, *options, status=1)[0]["reasons"][0]


def test_inflated_prompts_make_a_point_invalid(bench, server, count_tokens):
    server.count_tokens = lambda text: 100 + count_tokens(text)
    assert "stated length" in bench(server.url, "--requests", 4, status=1)[0]["reasons"][0]


def test_server_token_counts_replace_a_data_sets_estimates(bench, server, tmp_path):
    (point,) = bench(server.url, "--dataset", write_dataset(tmp_path / "rows.jsonl", 4))
    assert point["total_input_tokens"] == point["server_input_tokens"] < 4 * 410


def test_a_data_set_point_is_not_labelled_with_the_recipes_lengths(tmp_path, tokenizer_dir):
    dataset = {"dataset_name": "custom", "dataset_path": "rows.jsonl", "isl": 1024, "osl": 128}
    benchmark = {"type": "sa-bench", "concurrencies": [1], **dataset}
    (point,) = create_planned_context(tmp_path, 1, model=str(tokenizer_dir), benchmark=benchmark).plan.benchmark.points
    assert (point.isl, point.osl, point.load.isl, point.load.osl) == (None, None, 0, 0)


def test_concurrency_must_be_reached_unless_a_rate_limits_it(bench, server):
    options = ("--concurrency", 64, "--requests", 4)
    assert "concurrency 64 was not reached" in bench(server.url, *options, status=1)[0]["reasons"][0]
    assert bench(server.url, *options, "--rate", 100)[0]["peak_concurrency"] <= 4


def test_a_search_over_too_few_rows_has_no_answer(bench, server, tmp_path):
    dataset = write_dataset(tmp_path / "rows.jsonl", 3)
    points = bench(server.url, "--dataset", dataset, "--concurrency", "1,4096", "--max-p99-ttft-ms", 60000, status=1)
    assert points[-1]["best_concurrency"] is None
    assert "only 3 prompts" in points[-1]["notes"][-1]


def test_a_buffered_stream_is_invalid_and_its_tpot_is_null(bench, server):
    def generate_events(body):
        yield 0.3, {"choices": [{"text": " word" * body["max_tokens"], "finish_reason": "length"}]}

    server.events = generate_events
    (point,) = bench(server.url, "--requests", 4, "--osl", 32, status=1)
    assert "4 of 4 replies were not streamed" in point["reasons"][0]
    assert (point["median_tpot_ms"], point["p99_itl_ms"]) == (None, None)


@pytest.mark.parametrize("event", [b": ping\n\n", {"choices": [{"text": ""}]}])
def test_keep_alives_do_not_prevent_a_stall(bench, server, event):
    server.events = lambda body: repeat((0.05, event))
    (point,) = bench(server.url, "--requests", 4, "--stall-s", 2, status=1)
    assert "the server stopped answering" in point["reasons"][0]
    assert point["mean_ttft_ms"] is None


def test_no_result_in_an_output_directory_is_overwritten(bench, server, tmp_path):
    def read_results(pattern):
        results = (json.loads(path.read_text()) for path in tmp_path.rglob(pattern))
        return sorted((result["isl"], result["verdict"]) for result in results)

    options = ("--requests", 4, "--output", tmp_path)
    bench(server.url, *options)
    bench(server.url, *options, "--isl", 128)
    assert read_results("results_concurrency_4*") == [(128, "valid"), (256, "valid")]
    bench(server.url, *options, "--isl", 128, "--requests", 1, status=1)
    assert read_results("results_concurrency_4*") == [(256, "valid")]
    bench(server.url, *options, "--isl", 128)
    assert read_results("[ri]*.json") == [(128, "valid"), (256, "valid")]
    assert read_results("earlier_*") == [(128, "invalid"), (128, "valid")]
