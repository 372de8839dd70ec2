import re
from collections import Counter
from datetime import datetime

import pytest

from orchestrator.diagnosis.markers import SETUP_FINISHED
from orchestrator.supervisor.deployment.phase_timeline import PhaseTimeline
from tests.support.shared import SHARED


def measure_phases(lines, ready_at, *, is_ready=True):
    """`lines` are pairs of a time and a text. The step starts at time 0."""
    timeline = PhaseTimeline()
    timeline.begin_phase("container", 0)
    for time, text in lines:
        timeline.scan_chunk(text.encode(), time)
    timeline.close(ready_at, is_ready=is_ready)
    seconds = Counter()
    for span in timeline.spans:
        seconds[span.phase] += span.end - span.start
    assert seconds.total() == pytest.approx(ready_at)
    return dict(+seconds)


def test_a_compilation_interrupts_graph_capture_and_the_slowest_rank_ends_loading():
    lines = [
        (2, f"{SETUP_FINISHED}\n"),
        (10, "TP0] Init torch distributed begin.\n"),
        (11, "TP0] Load weight be"),
        (12, "gin. avail mem=1 GB\nTP1] Init torch distributed begin.\n"),
        (20, "TP0] Load weight end. elapsed=8.00 s\n"),
        (30, "TP1] Load weight end. elapsed=18.00 s\n"),
        (33, "Capture target decode CUDA graph begin. backend=full\n"),
        (35, "\rDeepGEMM warmup:   0%|   | 0/9 [00:00<?, ?it/s]"),
        (95, "\rDeepGEMM warmup: 100%|###| 9/9 [01:00<00:00, 1it/s]\n"),
        (99, "Capture target decode CUDA graph end. elapsed=66.00 s\nmax_total_num_tokens=9, chunked_prefill_size=1\n"),
    ]
    assert measure_phases(lines, 100) == {
        "container": 2,
        "imports": 8,
        "init": 2,
        "weights": 18,
        "unknown": 3,
        "compile": 60,
        "graph_capture": 6,
        "registration": 1,
    }


@pytest.mark.parametrize("last_line", ["", "INFO:     Waiting for application startup.\n"])
def test_a_log_without_markers_is_unknown(last_line):
    assert measure_phases([(2, f"{SETUP_FINISHED}\n"), (50, last_line)], 50) == {"container": 2, "unknown": 48}


def test_a_phase_without_its_end_line_is_unknown():
    lines = [
        (2, f"{SETUP_FINISHED}\n"),
        (5, "Starting to load model x...\n"),
        (90, "Waiting for application startup\n"),
    ]
    assert measure_phases(lines, 91) == {"container": 2, "imports": 3, "unknown": 85, "registration": 1}


def test_a_failed_worker_keeps_the_phase_in_which_it_failed():
    lines = [(2, f"{SETUP_FINISHED}\n"), (5, "Starting to load model x...\n")]
    assert measure_phases(lines, 9, is_ready=False) == {"container": 2, "imports": 3, "weights": 4}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # The engines' own figures, with the autotuner's time by its timestamps.
        ("vllm-b200-slurm-clean/server.log", {"weights": 40.4, "compile": 95.6 + 36, "graph_capture": 14}),
        ("vllm-spark-gemma/gemma4-nvfp4.log", {"weights": 101.9, "compile": 30.4 + 46, "graph_capture": 5}),
        ("sglang-spark-sigterm/sglang-int4.log", {"weights": 109.3 + 12.3, "graph_capture": 216.2 + 3.8}),
        ("dynamo-sglang-pd-startup/decode-startup.log", {"weights": 7.3, "compile": 20.9, "graph_capture": 3.6}),
    ],
)
def test_real_logs_agree_with_the_durations_that_the_engines_report(name, expected):
    if not (path := SHARED / "logs" / name).exists():
        pytest.skip("needs the reference logs")
    lines, first, time = [(0, f"{SETUP_FINISHED}\n")], None, 0
    for line in path.read_text(errors="replace").splitlines():
        if match := re.search(r"-\d\d[ T](\d\d:\d\d:\d\d)", line):
            stamp = datetime.strptime(match[1], "%H:%M:%S")
            first = first or stamp
            time = max(time, (stamp - first).total_seconds())
        lines.append((time, f"{line}\n"))

    seconds = measure_phases(lines, time)

    assert {phase: seconds[phase] for phase in expected} == pytest.approx(expected, abs=2)
