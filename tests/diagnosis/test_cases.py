"""Root cause analysis of whole jobs, whose errors mostly match no rule."""

import random
from pathlib import Path

import pytest

from orchestrator.diagnosis.explain import find_root_cause
from orchestrator.model.cause_codes import CauseCode
from tests.support.log_cases import expand_macros, load_cases

CASES = list(load_cases())
WEAK_EVIDENCE_CASES = (
    "only-symptoms",
    "etcd-nospace",
    "slow-consumer",
    "repeated-complaint-that-ends-in-progress",
    "start-up-ends-on-a-warning",
    "stopped-before-it-was-ready",
    "only-the-batch-scripts-copy-of-the-crash",
    "aiperf-completes-without-a-valid-request",
    "one-failed-request-per-hundred-successful-ones",
    "only-waits-after-a-warning-until-it-is-stopped",
)
"""Their best line is only a warning or a symptom, so any worker's crash outranks it."""


def assert_expected_cause(case, cause):
    if case.retry == "none":
        assert (cause.code, cause.file, cause.retry) == (CauseCode.NO_FAILURE, None, "no")
    else:
        assert (Path(cause.file).name, cause.line) in case.expected_lines
        assert cause.retry in case.retry.split("/")
        assert cause.cause and cause.advice


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_finds_the_expected_line_and_retry_advice(case, tmp_path):
    assert_expected_cause(case, find_root_cause(case.write_logs(tmp_path)))


@pytest.mark.parametrize(
    ("exception", "retry"),
    [
        ("RuntimeError: cuInit failed: CUDA_ERROR_NO_DEVICE", "other-nodes"),
        ("OSError: [Errno 121] Remote I/O error", "other-nodes"),
        ("RuntimeError: NET/OFI Request completed with error. RC: 103", "other-nodes"),
        ("urllib.error.HTTPError: HTTP Error 503: Service Unavailable", "same-nodes"),
        ("socket.gaierror: [Errno -5] No address associated with hostname", "same-nodes"),
        ("OSError: Consistency check failed: file should be of size 90 but has size 12", "same-nodes"),
        ("NotImplementedError: NVLink all-to-all is not supported with this quantization", "no"),
        ("RuntimeError: this GPU does not support FP8; try again with bf16", "no"),
        ("RuntimeError: [gloo/pair.cc:144] connect [10.0.0.2]:1234: Network is unreachable", "same-nodes"),
        ("KeyError: 'timeout'", "no"),
        ("RuntimeError: synchronizeWithTimeout(stream) returned 17", "no"),
        ("RuntimeError: /opt/timeout/run has no entry for --watchdog-timeout", "no"),
    ],
)
def test_an_unknown_exception_is_classified_by_its_keywords(exception, retry, tmp_path):
    lines = expand_macros(["Traceback (most recent call last):", "@frames", exception])
    (tmp_path / "n1_decode_w0.out").write_text("\n".join(lines))
    assert find_root_cause(tmp_path).retry == retry


def test_the_cause_includes_the_heading_and_the_inner_error(tmp_path):
    case = next(case for case in CASES if case.name == "triton-words-below-the-caret")
    assert "CompilationError: at 31:11: arange's range must be" in find_root_cause(case.write_logs(tmp_path)).cause


def test_an_assertion_without_a_message_is_described_by_its_statement(tmp_path):
    lines = [
        "Traceback (most recent call last):",
        '  File "a.py", line 1, in f',
        "    assert size % 64 == 0",
        "AssertionError",
    ]
    (tmp_path / "a.log").write_text("\n".join(lines))
    assert find_root_cause(tmp_path).cause.endswith("AssertionError at `assert size % 64 == 0`")


def test_neither_windows_line_ends_nor_the_order_of_writing_matter(tmp_path):
    for case in CASES:
        directory = tmp_path / case.name
        directory.mkdir()
        paths = list(case.write_logs(directory).iterdir())
        random.Random(case.name).shuffle(paths)
        for path in paths:
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
        assert_expected_cause(case, find_root_cause(directory))


@pytest.mark.parametrize("part", ["late-witness", "recovered"])
def test_an_additional_noisy_worker_does_not_change_the_cause(tmp_path, part):
    for case in CASES:
        if case.retry != "none" and case.name not in WEAK_EVIDENCE_CASES:
            (tmp_path / case.name).mkdir()
            (tmp_path / case.name / "n9_decode_w5.out").write_text("\n".join(expand_macros([f"@{part}"])))
            assert_expected_cause(case, find_root_cause(case.write_logs(tmp_path / case.name)))


@pytest.mark.parametrize("part", ["late-error", "early-error", "caught-exception"])
def test_the_last_line_of_an_idle_worker_does_not_hide_a_crash(tmp_path, part):
    case_names = ("pool-leak-check", "truncated-shard", "driver-mismatch-in-hook", "nvcc-rejects-architecture")
    for case in (case for case in CASES if case.name in case_names):
        (tmp_path / case.name).mkdir()
        (tmp_path / case.name / "n9_decode_w5.out").write_text("\n".join(expand_macros([f"@{part}"])))
        assert_expected_cause(case, find_root_cause(case.write_logs(tmp_path / case.name)))
    assert len(list(tmp_path.iterdir())) == len(case_names)


def test_a_failed_build_with_no_error_of_a_known_form_still_quotes_its_output(tmp_path):
    lines = ["Traceback (most recent call last):", "@frames", "RuntimeError: Ninja build failed. Ninja output:"]
    (tmp_path / "a.log").write_text("\n".join(expand_macros([*lines, "the licence of this compiler has lapsed"])))
    assert "the licence of this compiler has lapsed" in find_root_cause(tmp_path).cause


@pytest.mark.parametrize("filler", ["x", "x ", "1", "[a] ", " ", "a.", '")'])
def test_a_long_error_is_read(filler, tmp_path):
    line = f"ERROR 03-04 10:00:31 [a.py:1] Failed to {filler * 4000}: why\n"
    (tmp_path / "a.log").write_text(line * 20)
    assert find_root_cause(tmp_path).line == 1


def test_the_middle_of_a_very_long_line_is_not_a_message(tmp_path):
    payload = f"[7] 2026/03/04 10:00:01.1 [TRC] payload: {'word ' * 10_000}EACCES {'word ' * 10_000}\n"
    (tmp_path / "nats.log").write_text(payload * 20)
    assert find_root_cause(tmp_path).code == CauseCode.NO_FAILURE
