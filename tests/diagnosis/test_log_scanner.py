import pytest

from orchestrator.diagnosis.log_scanner import LogScanner
from orchestrator.diagnosis.markers import SETUP_FINISHED
from tests.support.log_cases import expand_macros, load_cases

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"


def build_log(*lines):
    return "\n".join([*expand_macros(lines), ""]).replace("<CR>", "\r").encode()


@pytest.mark.parametrize(
    "lines",
    [
        ["[2026-03-04 10:05:00 TP0] Scheduler hit an exception: Traceback (most recent call last):"],
        ["\x1b[1;36m(EngineCore_DP0 pid=3)\x1b[0;0m ERROR 03-04 10:05:00 [core.py:7] EngineCore failed to start."],
        ["2026-03-04T10:05:00.1Z ERROR core.run_engine_core: EngineCore encountered a fatal error."],
        ["3: [03/04/2026-10:05:00] [TRT-LLM] [RANK 3] [E] Failed to initialize executor on rank 3: no"],
        ["Traceback (most recent call last):", "@frames", OOM],
        ["WARNING a flag is deprecated", "[rank1]: Traceback (most recent call last):", f"[rank1]: {OOM}"],
        ["[2026-03-04 10:05:00] TokenizerManager hit an exception: Traceback (most recent call last):"],
        ["[2026-03-04 10:05:00] SIGQUIT received. signum=None, frame=None. It usually means one child failed."],
        [
            "(Worker_TP1 pid=4) ERROR 03-04 10:05:00 [executor.py:3] WorkerProc hit an exception.",
            "(Worker_TP1 pid=4) ERROR 03-04 10:05:00 [executor.py:3] Traceback (most recent call last):",
            f"(Worker_TP1 pid=4) ERROR 03-04 10:05:00 [executor.py:3] {OOM}",
        ],
        ["ERROR 03-04 10:05:00 [executor.py:9] Worker proc W-3 died unexpectedly, shutting down executor."],
        ["<CR>Loading: 10%<CR>Fatal Python error: Segmentation fault"],
        ["slurmstepd: error: Detected 1 oom_kill event in StepId=1.0"],
        ["\x1b[33mRank0 Task exit code: 1\x1b[0m"],
        ["Traceback (most recent call last):", "@frames", "KeyError: 1", "\x1b[33mRank0 Task exit code: 137\x1b[0m"],
        ["WARNING slow", "Traceback (most recent call last):", "@frames", "Rank0 Task exit code: 10"],
    ],
)
@pytest.mark.parametrize("chunk_size", [1, 13, 1 << 20])
def test_a_fatal_line_is_found_with_any_chunk_size(lines, chunk_size):
    log, scanner = build_log("@sglang-load", *lines), LogScanner()
    causes = [
        cause
        for offset in range(0, len(log), chunk_size)
        if (cause := scanner.scan_chunk(log[offset : offset + chunk_size]))
    ]
    assert [(cause.code, cause.line) for cause in causes] == [("fatal_log", log.count(b"\n"))]


@pytest.mark.parametrize(
    "lines",
    [
        [f"WARNING 03-04 10:05:00 [tuner.py:1] {OOM}"],
        ["\x1b[33mRank0 Task exit code: 0\x1b[0m"],
        ["WARNING this tactic failed, skipping it", "Traceback (most recent call last):", "@frames", OOM],
        ["[2026-03-04 10:05:00] Autotuning failed, falling back: Traceback (most recent call last):", OOM],
        [
            *("WARNING this tactic failed, skipping it", "Traceback (most recent call last):", "KeyError: 1", ""),
            "During handling of the above exception, another exception occurred:",
            *("", "Traceback (most recent call last):", "@frames", OOM),
        ],
        [f"INFO 03-04 10:05:00 [logger.py:1] prompt: 'log: 5/5 [00:01<00:00, 2.0it/s][rank0]: {OOM}'"],
        [
            "(W0 pid=1) WARNING 03-04 10:05:00 [tuner.py:1] autotuning failed",
            "(W1 pid=2) INFO 03-04 10:05:00 [tuner.py:2] tuning",
            "(W0 pid=1) Traceback (most recent call last):",
            f"(W0 pid=1) {OOM}",
        ],
        ["Exception ignored in: <function f>", "Traceback (most recent call last):", OOM],
        [f"[2026-03-04 10:05:00] Receive: obj=GenerateReqInput(text='why {OOM}?')"],
        ["INFO 03-04 10:05:00 [logger.py:1] prompt: 'Fatal Python error: Aborted'"],
        ["Traceback (most recent call last):", '    logger.error(f"Scheduler hit an exception: {error}")'],
        ["ERROR Traceback (most recent call last):", "@frames", "ValueError: the prompt is too long"],
        ["OSError: [Errno 111] Connection refused"],
        # A handler caught these. SGLang prints no levels, so there a warning looks like this too.
        ["[2026-03-04 10:05:00] Error in the image processor: Traceback (most recent call last):", OOM],
        ["[2026-03-04 10:05:00 TP0] Tuning failed for one shape", "Traceback (most recent call last):", OOM],
        [
            "(APIServer pid=1) ERROR 03-04 10:05:00 [serving.py:3] Error in preprocessing prompt inputs",
            "(APIServer pid=1) ERROR 03-04 10:05:00 [serving.py:3] Traceback (most recent call last):",
            f"(APIServer pid=1) ERROR 03-04 10:05:00 [serving.py:3] {OOM}",
        ],
    ],
)
def test_a_handled_error_is_not_fatal(lines):
    assert LogScanner().scan_chunk(build_log(*lines)) is None
    scanner = LogScanner()
    assert not any(scanner.scan_chunk(line) for line in build_log(*lines).splitlines(keepends=True))


def test_no_log_of_a_healthy_job_is_fatal():
    healthy = [case for case in load_cases() if case.retry == "none"]
    assert healthy
    assert not any(LogScanner().scan_chunk(build_log(*lines)) for case in healthy for lines in case.logs.values())


def test_a_recipe_adds_patterns_and_can_disable_the_built_in_ones():
    scanner = LogScanner([r"shard \d+ is gone"], fatal_markers=False)
    assert scanner.scan_chunk(build_log(OOM)) is None
    cause = scanner.scan_chunk(build_log("fine", "INFO shard 12 is gone, HF_TOKEN=abcdefgh"))
    assert (cause.line, cause.text) == (3, "INFO shard 12 is gone, HF_TOKEN=<redacted>")


@pytest.mark.parametrize(
    ("lines", "phase"),
    [
        (["@sglang-start"], "starting"),
        (["@sglang-load"], "loading"),
        (["@sglang-capture"], "capturing graphs"),
        (["@sglang-capture", "[2026-03-04 10:03:21 TP7] Load weight begin."], "capturing graphs"),
        (["@sglang-load", "Capture target prefill CUDA graph begin. backend=full"], "capturing graphs"),
        (["@sglang-capture", "Capture target prefill CUDA graph end. elapsed=9 s"], "capturing graphs"),
        (["@sglang-capture", "max_total_num_tokens=655360, chunked_prefill_size=8192"], "warming up"),
        (["@vllm-load"], "loading"),
        (["@vllm-load", "INFO 03-04 10:02:00 [backends.py:5] Dynamo bytecode transform time: 9 s"], "compiling"),
        (["@vllm-ready"], "warming up"),
        (["@trtllm-start"], "loading"),
        (["2026-03-04T10:00:01.0Z  INFO main.launch_workers: Creating mocker worker 1/1"], "loading"),
    ],
)
def test_the_startup_phase_is_detected(lines, phase):
    scanner = LogScanner()
    scanner.scan_chunk(build_log(*lines))
    assert scanner.phase == phase


def test_a_progress_bar_shows_its_phase_before_its_line_ends():
    scanner = LogScanner()
    scanner.scan_chunk(b"\rCapturing CUDA graphs:  2%\rCapturing CUDA graphs:  4%")
    assert scanner.phase == "capturing graphs"


@pytest.mark.parametrize("chunk_size", [1, 13, 1 << 20])
def test_no_line_is_fatal_until_each_task_has_finished_its_setup(chunk_size):
    log, scanner = build_log(OOM, SETUP_FINISHED, OOM, SETUP_FINISHED, OOM), LogScanner(setup_count=2)

    causes = [
        cause
        for offset in range(0, len(log), chunk_size)
        if (cause := scanner.scan_chunk(log[offset : offset + chunk_size]))
    ]

    assert [cause.line for cause in causes] == [5]


def test_compile_progress_is_counted_while_serving():
    scanner = LogScanner()
    scanner.scan_chunk(build_log("Capture cuda graph end.", "Decode batch. #running-req: 1"))
    assert scanner.compile_line_count == 0

    scanner.scan_chunk(b"DeepGEMM warmup:   3%|  | 512/16384 [00:30<15:00, 17.0it/s]\r")

    assert scanner.compile_line_count == 1
