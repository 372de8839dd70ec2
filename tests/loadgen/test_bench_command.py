"""`slurmserve bench`, as a process, against a server whose faults are known."""

import json
import os
import signal
import socket
import ssl
import subprocess
import threading
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from tests.support.timed_server import run_timed_server
from tests.support.wait import wait_until


def list_child_pids(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def test_a_point_sends_sa_benchs_requests_and_writes_its_keys(bench, server, tmp_path):
    server.gate, server.gap_s = 4, 0.1
    (point,) = bench(server.url + "/v1", "--requests", 12, "--output", tmp_path)

    bodies = [each.body for each in server.list_requests("/v1/completions")]
    assert len(bodies) == 13
    assert bodies[0]["prompt"][-500:] in {body["prompt"][-500:] for body in bodies[1:]}
    assert {key: value for key, value in bodies[0].items() if key not in ("prompt", "max_tokens")} == {
        "model": "m",
        "temperature": 0.0,
        "logprobs": None,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert (server.peak_open, len({each.connection for each in server.requests})) == (4, 13)
    assert (point["verdict"], point["completed"], point["request_rate"]) == ("valid", 12, "inf")
    assert point["total_output_tokens"] == sum(body["max_tokens"] for body in bodies[1:])
    saved = json.loads((tmp_path / "results_concurrency_4.json").read_text())
    assert point.items() <= saved.items()
    assert saved["generated_texts"] == [" word" * length for length in saved["output_lens"]]
    assert [len(gaps) + 1 for gaps in saved["itls"]] == saved["output_lens"]
    assert all(type(value) is float for key, value in saved.items() if key.endswith("ms") or "tpot" in key)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("error-event", "temporarily unavailable"),
        ("no-finish", "without a finish reason"),
        ("drop", "closed it before the reply ended"),
        ("http-500", "HTTP 500"),
        ("short", "1 of 8 outputs were cut short"),
        ("hang", "the server stopped answering"),
    ],
)
def test_one_bad_reply_makes_the_point_invalid(bench, server, tmp_path, monkeypatch, fault, reason):
    monkeypatch.setenv("OPENAI_API_KEY", "planted-secret")
    server.fault = lambda number: fault if number == 3 else None
    (tmp_path / "results_concurrency_4.json").write_text("an earlier run")
    (point,) = bench(
        server.url, "--requests", 8, "--stall-s", 2 if fault == "hang" else 60, "--output", tmp_path, status=1
    )
    assert point["verdict"] == "invalid"
    assert reason in point["reasons"][0]
    assert server.requests[0].headers["authorization"] == "Bearer planted-secret"
    assert not list(tmp_path.rglob("results_concurrency_*"))
    assert (tmp_path / "earlier_results_concurrency_4.json").read_text() == "an earlier run"
    assert "planted-secret" not in (tmp_path / "invalid/invalid_results_concurrency_4.json").read_text()


def test_an_allowed_share_of_failures_is_counted(bench, server):
    server.fault = lambda number: "drop" if number == 3 else None
    (point,) = bench(server.url, "--requests", 20, "--max-failed-share", 0.05)
    assert (point["verdict"], point["failed"], point["completed"]) == ("valid", 1, 19)
    assert "1 of 20 requests failed" in point["notes"][0]


def test_a_refused_connection_is_reported(bench):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        (point,) = bench(f"127.0.0.1:{unused.getsockname()[1]}", status=1)
    assert "Connection refused" in point["reasons"][0]


def test_output_is_tokenized_when_the_server_reports_no_usage(bench, server):
    server.usage = False
    (point,) = bench(server.url, "--endpoint", "chat", "--requests", 8, "--reuse-connections")
    # Without usage, probes for cached prompts may follow the measured requests.
    measured = server.list_requests("/v1/chat/completions")[1:9]
    bodies = [each.body for each in measured]
    assert point["total_output_tokens"] == sum(body["max_tokens"] for body in bodies) > 0
    assert "<|im_start|>user" not in bodies[0]["messages"][0]["content"]
    assert len({each.connection for each in measured}) <= 4


def pause_sender(process, duration_s):
    (sender,) = list_child_pids(process)
    os.kill(sender, signal.SIGSTOP)
    threading.Timer(duration_s, os.kill, (sender, signal.SIGCONT)).start()


def test_a_paused_sender_is_reported_as_the_bottleneck(bench_argv, server):
    server.fault = lambda number: pause_sender(process, 1.5) if number == 2 else None
    with subprocess.Popen(bench_argv(server.url, "--requests", 8), stdout=subprocess.PIPE) as process:
        assert "the client was the bottleneck" in json.load(process.stdout)["reasons"][0]


def test_a_short_pause_that_inflates_the_mean_ttft_is_reported(bench_argv, server):
    server.ttft_s, server.gap_s = 0.05, 0.02
    server.fault = lambda number: pause_sender(process, 0.45) if number == 4 else None
    options = ("--requests", 4, "--osl", 55, "--range-ratio", 1)
    with subprocess.Popen(bench_argv(server.url, *options), stdout=subprocess.PIPE) as process:
        assert "the client was the bottleneck" in json.load(process.stdout)["reasons"][0]


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_sender_outlives_the_command(bench_argv, server, stop_signal, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    server.fault = lambda number: "hang" if number else None
    with subprocess.Popen(bench_argv(server.url), stderr=subprocess.PIPE) as process:
        wait_until(lambda: len(server.requests) == 5)
        process.send_signal(stop_signal)
        # The senders hold this pipe open for as long as they live.
        assert b"Traceback" not in process.stderr.read()
    assert stop_signal == signal.SIGKILL or not list(tmp_path.iterdir())


def test_arrivals_are_never_ahead_of_sa_benchs_poisson_process(bench, server):
    (point,) = bench(server.url, "--rate", 40, "--requests", 20, "--no-chat-template", "--concurrency", 20)
    random = np.random.RandomState(0)
    for low, high in ((204, 257), (3, 5), (0, 49152)):
        random.randint(low, high, size=20)
    due = np.cumsum([0] + [random.gamma(1.0, 1 / 40) for _ in range(19)])
    assert point["request_rate"] == 40
    assert all(
        each.received_at - server.requests[0].received_at > at - 0.005
        for each, at in zip(server.requests[1:], due, strict=True)
    )


def test_streams_are_spread_over_processes_and_each_request_is_sent_once(bench, server):
    server.gate = 300
    (point,) = bench(server.url, "--concurrency", 300, "--requests", 450, "--osl", 2, "--rate", 2000)
    assert point["client_processes"] == min(2, len(os.sched_getaffinity(0)))
    assert (server.peak_open, len(server.requests), point["completed"]) == (300, 451, 450)
    assert len({each.body["prompt"] for each in server.requests}) == 451


def group_by_session(server):
    found = defaultdict(list)
    for each in server.requests[1:]:
        found[each.headers["x-session-id"]].append(each)
    return list(found.values())


def test_agentic_sessions_build_on_the_models_own_replies(bench, server, count_tokens):
    server.cache, server.count_tokens = "prefix", count_tokens
    shape = ("--turns", 3, "--prefixes", 2, "--prefix-tokens", 300, "--turn-tokens", 20, "--think-time-s", 0.01)
    (point,) = bench(server.url, "--agentic", "--requests", 6, *shape)
    assert [len(turns) for turns in group_by_session(server)] == [3] * 6
    assert len({turns[0].body["messages"][0]["content"] for turns in group_by_session(server)}) == 2
    for turns in group_by_session(server):
        for before, after in pairwise(each.body for each in turns):
            reply = {"role": "assistant", "content": " word" * before["max_tokens"]}
            assert after["messages"][:-1] == [*before["messages"], reply]
    assert (point["completed"], point["verdict"]) == (18, "valid")
    assert 0.6 < point["cached_share"] < 0.95


def test_a_trace_is_replayed_with_its_shared_blocks_and_think_time(bench, server, tmp_path):
    rows = [
        {"timestamp": 0, "input_length": 600, "output_length": 3, "hash_ids": [1, 2]},
        {"timestamp": 5, "input_length": 700, "output_length": 4, "hash_ids": [1, 3]},
        {"session_id": "s", "input_length": 10, "output_length": 1},
        {"session_id": "s", "input_length": 7, "output_length": 2, "delay": 200},
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    bench(server.url, "--trace", tmp_path / "trace.jsonl", "--requests", 4, "--concurrency", 1)
    first, second, opening, follow_up, again = (
        each.body["messages"][-1]["content"].split() for each in server.requests[1:]
    )
    assert [len(words) for words in (first, second, opening, follow_up, again)] == [600, 700, 10, 7, 600]
    assert first[:512] == second[:512] != again[:512]
    assert first[512:600] != second[512:600]
    assert [each.body["max_tokens"] for each in server.requests[1:]] == [3, 4, 1, 2, 3]
    assert len(server.requests[4].body["messages"]) == 3
    assert server.requests[4].received_at - server.requests[3].received_at > 0.19


def test_a_goal_is_searched_for_with_repeats(bench, server):
    points = bench(server.url, "--concurrency", "1,4", "--max-p99-ttft-ms", 60000, "--repeats", 2, "--osl", 2)
    assert [point["max_concurrency"] for point in points] == [2, 4]
    assert points[-1]["best_concurrency"] == 4
    assert len(points[0]["repeats"]) == 2
    assert points[0]["confidence_95"]["output_throughput"] > 0


def test_https_checks_the_certificate(bench, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with run_timed_server(tls) as server:
        url = f"https://localhost:{server.port}"
        assert "certificate verify failed" in bench(url, status=1)[0]["reasons"][0]
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert bench(url, "--requests", 8)[0]["completed"] == 8


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (("--concurrency", "0"), 2, "whole numbers from 1 up"),
        (("--rate", "nan"), 2, "finite"),
        (("--max-p99-ttft-ms", 5), 2, "needs a range"),
        (("--concurrency", 10**6), 1, "at most 50000 streams"),
        (("--custom-tokenizer", "absent.Tokenizer"), 1, "No module named 'absent'"),
    ],
)
def test_invalid_options_are_reported(bench, server, options, status, message):
    assert message in bench(server.url, *options, status=status)
    assert not server.requests


def test_an_interrupted_rerun_leaves_no_earlier_result_in_its_place(bench, bench_argv, server, tmp_path):
    options = ("--concurrency", "1,2", "--output", tmp_path)
    bench(server.url, *options)
    received = threading.Event()
    server.fault = lambda _: received.set() or "hang"
    with subprocess.Popen(bench_argv(server.url, *options)) as process:
        try:
            assert received.wait(60)
        finally:
            process.terminate()
    assert sorted(path.name for path in tmp_path.glob("*.json")) == [
        f"earlier_results_concurrency_{concurrency}.json" for concurrency in (1, 2)
    ]
