"""Times `slurmserve why` on a gigabyte of logs, beside `grep -rci error`, and checks that it finds the cause.

python benchmarks/why_speed.py [MEGABYTES]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

CAUSE = "ValueError: the draft model has 4 layers, and the target expects 1"
CRASH = f'[2026-03-04 10:30:00 TP0] Scheduler hit an exception: Traceback (most recent call last):\n  File "a.py", line 1, in f\n{CAUSE}\n'  # noqa: E501
WORDS = ["slot", "block", "page", "token", "queue", "route", "shard", "lease", "stream", "index", "worker"]
rng = random.Random(0)


def format_routine_lines(stamp: str) -> str:
    return (
        f"[{stamp} DP3 TP3] Decode batch, #running-req: {rng.randrange(999)}, #token: {rng.randrange(10**6)}, "
        "token usage: 0.31, cuda graph: True, gen throughput (token/s): 1234.5, #queue-req: 0\n"
    )


def format_repeated_error(stamp: str) -> str:
    request = f"{rng.getrandbits(128):032x}"
    return f"[{stamp} TP1] ERROR Decode transfer failed for request {request}: KVTransferError: it might be dead\n"


def format_distinct_errors(stamp: str) -> str:
    return f"[{stamp} TP1] ERROR request failed: no responders for {' '.join(rng.choices(WORDS, k=9))}\n"


def format_tracebacks(stamp: str) -> str:
    frames = '  File "/opt/engine/handler.py", line 88, in generate\n    await stream.next()\n' * 10
    return f"[{stamp}] ERROR Traceback (most recent call last):\n{frames}EngineDeadError: {rng.choice(WORDS)}\n"


def format_progress_bar(stamp: str) -> str:
    return f"\rLoading safetensors checkpoint shards: {rng.randrange(100)}% Completed"


def write_logs(directory: Path, megabytes: int, logs: int, flood: Callable[[str], str]) -> None:
    """Routine lines, then the crash in the middle of one log, and after it the flood in all."""
    blocks = []
    for make, stamp in ((format_routine_lines, "2026-03-04 10:29:00"), (flood, "2026-03-04 10:30:09")):
        count = 500_000 // len(make(stamp))
        blocks.append("".join(make(stamp) for _ in range(count)).encode())
    for index in range(logs):
        total = 2 * megabytes // logs
        before = total if flood is format_routine_lines else max(total // 10, 1)
        with (directory / f"n{index}_decode_w{index}.out").open("wb") as file:
            file.writelines([blocks[0]] * before)
            file.write(CRASH.encode() if index == logs // 2 else b"")
            file.writelines([blocks[1]] * (total - before))


def write_small_logs(directory: Path, logs: int) -> None:
    """A hundred routine lines in each log, and the crash at the end of one."""
    for index in range(logs):
        lines = [format_routine_lines(f"2026-03-04 10:29:{second % 60:02}") for second in range(100)]
        (directory / f"n{index}_decode_w{index}.out").write_text("".join(lines) + CRASH * (index == logs // 2))


def run_measured(*argv: str) -> tuple[float, float, float, str]:
    """Seconds, CPU seconds, peak megabytes and output."""
    started = time.perf_counter()
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output


def main() -> None:
    megabytes = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    print(f"{megabytes} MB; the goal for 1000 MB is 5 s and 200 MB, and for 3000 small logs 3 CPU-seconds")
    print(f"{'after the crash':16} {'logs':>4} {'why s':>6} {'CPU s':>6} {'MB':>4} {'grep s':>6} {'ratio':>5}  cause")
    cases = [
        (format_routine_lines, 40),
        (format_repeated_error, 1),
        (format_repeated_error, 40),
        (format_distinct_errors, 40),
        (format_tracebacks, 40),
    ]
    for flood, logs in [*cases, (format_distinct_errors, 400), (format_progress_bar, 4), (None, 3000)]:
        with tempfile.TemporaryDirectory() as directory:
            if flood:
                write_logs(Path(directory), megabytes, logs, flood)
            else:
                write_small_logs(Path(directory), logs)
            grep_s, *_ = run_measured("grep", "-rci", "error", directory)
            why_s, cpu_s, memory, output = run_measured(
                sys.executable, "-m", "orchestrator", "why", directory, "--json"
            )
        found = "found" if json.loads(output)["text"] == CAUSE else "MISSED"
        times = f"{why_s:6.2f} {cpu_s:6.2f} {memory:4.0f} {grep_s:6.2f} {why_s / grep_s:5.1f}"
        print(f"{flood.__name__.removeprefix('format_') if flood else 'small logs':16} {logs:4} {times}  {found}")


if __name__ == "__main__":
    main()
