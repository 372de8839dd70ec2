"""Logs that are huge, damaged or full of secrets."""

import json
import os
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.diagnosis.explain import find_root_cause
from orchestrator.diagnosis.log_scanner import LogScanner
from orchestrator.diagnosis.parsing.log_sampler import LogSampler
from orchestrator.diagnosis.quoting import quote_log_line
from orchestrator.diagnosis.rules import load_rules

ACTIVITY_LINE = b"[2026-03-04 10:04:00 TP0] Decode batch. #running-req: 40, #token: 90000, token usage: 0.31\n"
CRASH = b'[2026-03-04 10:05:00 TP0] Traceback (most recent call last):\n  File "a.py", line 1\nodd.Failure: lost\n'
REPEATED_ERROR = b"[2026-03-04 10:05:09 TP0] ERROR request 17 failed: no responders\n"


@pytest.mark.parametrize(
    "before",
    [
        ACTIVITY_LINE * 30_000,
        ACTIVITY_LINE * (2**20 // len(ACTIVITY_LINE)),
        REPEATED_ERROR.replace(b"10:05:09", b"10:01:00") * 40_000 + ACTIVITY_LINE,
        b"\rLoading: 7%" * 300_000 + b"\n",
        b"x" * 3_000_000 + b"\n",
        b"\0" * 3_000_000 + random.Random(0).randbytes(300_000) + b"\n",
    ],
    ids=["routine", "chunk edge", "errors", "progress bar", "one long line", "binary"],
)
def test_a_crash_in_the_middle_of_a_large_log_keeps_its_line_number(tmp_path, before):
    (tmp_path / "worker.log").write_bytes(before + CRASH + REPEATED_ERROR * 30_000)
    cause = find_root_cause(tmp_path)
    assert (cause.line, cause.text) == (before.count(b"\n") + 3, "odd.Failure: lost")


@pytest.mark.parametrize("count", [300, 300_000])
def test_an_error_at_the_end_of_a_progress_bar(tmp_path, count):
    (tmp_path / "worker.log").write_bytes(b"a\n" + b"\rLoading: 7%" * count + b"\rValueError: bad shard")
    cause = find_root_cause(tmp_path)
    assert (cause.line, cause.text) == (2, "ValueError: bad shard")


def test_every_sampled_line_keeps_its_line_number(tmp_path):
    rng = random.Random(1)
    words = [b"fine " * 20] * 400 + [b"error in %s", b"Traceback (most recent call last):", b""]
    lines = [b"%d " % number + rng.choice(words) for number in range(1, 40_000)]
    (tmp_path / "log").write_bytes(b"\n".join(lines))
    sampled_lines = list(LogSampler(load_rules(), log_count=1).read_lines(tmp_path / "log"))
    numbers = [number for number, _ in sampled_lines]
    assert all(lines[number - 1] == line for number, line in sampled_lines)
    assert numbers == sorted(set(numbers))
    assert (numbers[0], numbers[-1]) == (1, len(lines))
    assert len(sampled_lines) < len(lines)


PIECES = st.sampled_from(
    [
        *("Traceback (most recent call last):", "ValueError: x", "\n", "\r", " ", "[", "]", "ERROR ", "0: ", '{"'),
        *("9999-99-99 99:99:99", "0000-01-01T00:00:00+99:99", "02-30 10:00:00", "E9999 10:00:00 1 a.c:1]"),
        *("During handling of the above exception", "panicked at a:1:", "Last 5 lines of log:", "[ERROR]   "),
        *(" ON n CANCELLED AT ", "9999-12-31 23:59:59", '{"level":"error"}', "\ud7ff", "│"),
    ]
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(PIECES, max_size=30))
def test_arbitrary_text_raises_no_exception(tmp_path_factory, pieces):
    log = tmp_path_factory.getbasetemp() / "any.log"
    log.write_text("".join(pieces))
    cause = find_root_cause(log)
    assert cause.line is None or 1 <= cause.line <= pieces.count("\n") + 1
    LogScanner().scan_chunk(log.read_bytes())


def test_results_scripts_and_pipes_are_not_logs(tmp_path):
    for name in ("results.json", "sbatch_script.sh", "stacks/decode-0.txt", "earlier/1/decode.out"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text("ValueError: not a log\n")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "logs").symlink_to(tmp_path)
    (tmp_path / "fine.out").write_text("hello\n")
    assert find_root_cause(tmp_path).cause == "No failure shows in 1 log."


def test_only_the_last_attempt_of_a_job_directory_is_read(tmp_path):
    for number in (2, 10):
        (tmp_path / f"attempts/{number}/logs").mkdir(parents=True)
        (tmp_path / f"attempts/{number}/logs/gpu-07_prefill_w3.out").write_text(f"ValueError: {number}\n")
    cause = find_root_cause(tmp_path)
    assert (cause.text, cause.node, cause.role, cause.step) == ("ValueError: 10", "gpu-07", "prefill", "prefill-3")


@pytest.mark.parametrize(
    "text",
    [
        "HF_TOKEN=PLANTED99 was refused",
        "env={'NGC_API_KEY': 'PLANTED99'}",
        "error: unrecognized arguments: --api-key PLANTED99",
        "Command '['serve', '--hf-token', 'PLANTED99']' failed",
        "cannot reach nats://user:PLANTED99@10.0.0.1:4222",
        "401 for https://hub/model?token=PLANTED99&x=1",
        "Authorization: Bearer PLANTED99",
        "Invalid credential hf_PLANTED99aaaaaaaaaaaaaaaa",
        "cannot reach nats://PLANTED99@n1:4222",
        "cannot clone https://PLANTED99aaaaaaaaaaaaaaaa:x-oauth-basic@example.com/x",
        "cannot reach redis://:p@PLANTED99@n1",
        "GET /api/whoami/hf_PLANTED99aaaaaaaaaaaaaaaa",
        "password=ab;PLANTED99",
        "db/password: PLANTED99",
        "PASSWORD=$PLANTED99",
        "the value from-PLANTED99-env is wrong",
    ],
)
def test_secrets_are_masked(tmp_path, monkeypatch, text):
    monkeypatch.setenv("MY_PASSWORD", "from-PLANTED99-env")
    (tmp_path / "a.log").write_text(f"RuntimeError: {text}\n")
    (tmp_path / "b.log").write_text(f"RuntimeError: {text}\n")
    cause = find_root_cause(tmp_path)
    assert "<redacted>" in cause.text
    assert cause.effects
    assert "PLANTED99" not in repr(cause)


def test_settings_are_not_masked():
    text = "max_num_tokens=1048576, #token: 9000000, eos_token_id=128001, docker://r#a/b@sha256:abcdef"
    text += " in hf_raise_for_status"
    assert quote_log_line(text) == text


def test_a_long_traceback_inside_a_json_record_gives_its_exception(tmp_path):
    frames = '  File "/opt/engine/runner.py", line 412, in run\n    step()\n' * 150
    message = f"Scheduler hit an exception: Traceback (most recent call last):\n{frames}KeyError: 'w2'\n"
    (tmp_path / "n1_agg_w0.out").write_text("\n" + json.dumps({"level": "ERROR", "message": message}) + "\n")
    cause = find_root_cause(tmp_path)
    assert (cause.line, cause.text) == (2, "KeyError: 'w2'")


@pytest.mark.parametrize("text", ["level=\u0130NFO starting", "warn\u0130ng: starting"])
def test_a_level_in_another_alphabet_is_plain_text(tmp_path, text):
    (tmp_path / "a.log").write_text(f"{text}\nValueError: the size is odd\n")
    assert find_root_cause(tmp_path).line == 2


def test_a_gpu_that_lost_its_peer_is_no_suspect(tmp_path):
    error = "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"
    (tmp_path / "n2_decode_w0.out").write_text(f"Traceback (most recent call last):\n{error}\n")
    cause = find_root_cause(tmp_path)
    assert (cause.retry, cause.suspect_nodes) == ("other-nodes", ())


def test_a_benchmark_exit_is_not_attributed_to_the_image(tmp_path):
    (tmp_path / "sweep_1.log").write_text("[ERROR] Benchmark command bench.sh failed with exit code 1\n")
    cause = find_root_cause(tmp_path)
    assert (cause.line, cause.shared) == (1, None)


def test_a_shell_error_below_a_symptom_below_a_heading_yields_a_cause(tmp_path):
    lines = [
        "Traceback (most recent call last):",
        "RuntimeError: Worker failed:",
        "RuntimeError: Engine core initialization failed. See root cause above.",
        "run.sh: line 9: kill: (12) - No such process",
    ]
    (tmp_path / "a.log").write_text("\n".join(lines))
    assert find_root_cause(tmp_path).retry == "no"
