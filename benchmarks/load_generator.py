"""The load generator beside vllm-rs and sa-bench, on a server with known timing.

    python benchmarks/load_generator.py --tokenizer DIR [--vllm-rs PATH]
                                        [--sa-bench DIR --sa-bench-python PYTHON]

`--vllm-rs` is the file `vllm/vllm-rs` in PyPI's `vllm` wheel, and `--sa-bench` is srt-slurm's
`src/srtctl/benchmarks/scripts/sa-bench`. Each client runs as a user would run it, so its CPU time includes
start-up, prompts and the analysis. slurmserve starts with an empty prompt cache.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(CHECKOUT))

from tests.support.reference_clients import build_sa_bench_argv, build_vllm_rs_argv  # noqa: E402
from tests.support.timed_server import run_timed_server  # noqa: E402

TTFT_S = 0.1


class LoadShape(NamedTuple):
    concurrency: int
    tokens_per_s: int
    requests: int
    isl: int
    osl: int


DEFAULT_SHAPES = (
    LoadShape(256, 50, 1024, 1024, 256),
    LoadShape(128, 100, 128, 128, 1500),
    LoadShape(512, 30, 512, 2048, 300),
)


@dataclass
class ClientRun:
    cpu_s: float
    peak_mb: float
    peak_sockets: int
    output_tokens: float
    ttft_ms: float
    verdict: str

    @property
    def tokens_per_cpu_s(self):
        return self.output_tokens / self.cpu_s


@contextlib.contextmanager
def start_server(ttft_s, gap_s, processes=1):
    """The URL of timed servers that share one port."""
    port = 0
    with contextlib.ExitStack() as stack:
        for _ in range(processes):
            with socket.create_server(("127.0.0.1", port), reuse_port=True) as listener:
                port, fd = listener.getsockname()[1], listener.fileno()
                argv = [sys.executable, "-m", "tests.support.timed_server", str(ttft_s), str(gap_s), str(fd)]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                stack.enter_context(subprocess.Popen(argv, cwd=CHECKOUT, pass_fds=[fd], **pipes)).stdout.readline()
        yield f"http://127.0.0.1:{port}"


def read_usage(pid):
    """The resident megabytes and the open files of a process and its children."""
    try:
        megabytes = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6
        files = len(os.listdir(f"/proc/{pid}/fd"))
        below = [read_usage(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    except OSError:
        return 0, 0
    return megabytes + sum(each[0] for each in below), files + sum(each[1] for each in below)


def run_client(options, client, url, **shape):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        result = directory / "result.json"
        if client == "sa-bench":
            argv = build_sa_bench_argv(
                options.sa_bench_python, options.sa_bench, url, options.tokenizer, result=result, **shape
            )
        elif client == "vllm-rs":
            argv = build_vllm_rs_argv(options.vllm_rs, url, options.tokenizer, result=result, **shape)
        else:
            argv = [sys.executable, "-m", "orchestrator", "bench", url, "--model", "m", "--output", directory]
            argv += ["--tokenizer", options.tokenizer, *(f"--{key}={value}" for key, value in shape.items())]
        peaks = (0, 0)
        with (directory / "log").open("w") as log:
            env = os.environ | {"SLURMSERVE_HOME": name}
            process = subprocess.Popen(argv, stdout=log, stderr=log, env=env)
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                peaks = tuple(map(max, peaks, read_usage(process.pid), strict=True))
                time.sleep(0.25)
            process.returncode = ended[1]
        cpu_s = ended[2].ru_utime + ended[2].ru_stime
        files = [*directory.glob("result*.json"), *directory.glob("invalid/*.json")]
        if not files:
            sys.exit(f"{client} gave no result:\n{(directory / 'log').read_text()[-2000:]}")
        keys = json.loads(files[0].read_text())
        verdict = "; ".join(keys.get("reasons", [])) or keys.get("verdict", "")
        return ClientRun(cpu_s, *peaks, keys["total_output_tokens"], keys["mean_ttft_ms"], verdict)


def compare_throughput(options, clients):
    for shape in options.shape or DEFAULT_SHAPES:
        print(
            f"{shape.concurrency:,} streams of {shape.tokens_per_s:,} tokens/s, {shape.requests:,} requests of "
            f"{shape.isl:,} in and {shape.osl:,} out, true TTFT {TTFT_S * 1000:g} ms, medians of {options.runs} runs"
        )
        arguments = shape._asdict()
        gap_s = 1 / arguments.pop("tokens_per_s")
        runs = {client: [] for client in clients}
        for index in range(options.runs):
            for client in reversed(clients) if index % 2 else clients:
                with start_server(TTFT_S, gap_s) as url:
                    runs[client].append(run_client(options, client, url, **arguments))
        print_comparison(runs)


def print_comparison(runs):
    """`runs` maps each client to its ClientRuns. A ratio compares the two runs of one round."""
    for client, results in runs.items():
        print(
            f"  {client:11}{median(each.tokens_per_cpu_s for each in results):9,.0f} tokens per CPU-second   mean TTFT "
            f"{median(each.ttft_ms for each in results):6.1f} ms   {median(each.peak_mb for each in results):5.0f} MB"
            f"   {'; '.join(sorted({each.verdict for each in results}))}"
        )
    for client in [each for each in runs if each != "slurmserve"]:
        pairs = list(zip(runs["slurmserve"], runs[client], strict=True))
        speeds = [ours.tokens_per_cpu_s / peer.tokens_per_cpu_s for ours, peer in pairs]
        error = median(abs(ours.ttft_ms - TTFT_S * 1000) / abs(peer.ttft_ms - TTFT_S * 1000) for ours, peer in pairs)
        print(
            f"  against {client}: {median(speeds):.2f}x the tokens per CPU-second "
            f"({min(speeds):.2f} to {max(speeds):.2f}), {error:.2f}x the TTFT error"
        )


def compare_preparation(options, clients):
    print("From the command to its first request, with 2,048 prompts of 8,192 tokens")
    seconds = {}
    for client in clients:
        with run_timed_server() as timed:
            started = time.monotonic()
            run_client(options, client, timed.url, isl=8192, osl=2, concurrency=16, requests=2048)
        seconds[client] = timed.requests[0].received_at - started
        print(f"  {client:11}{seconds[client]:6.2f} s   {seconds[client] / seconds['slurmserve']:.1f}x")


def measure_point_gaps(options, clients):
    with run_timed_server() as timed, tempfile.TemporaryDirectory() as home:
        argv = [sys.executable, "-m", "orchestrator", "bench", timed.url, "--model=m", "--isl=8192", "--osl=1"]
        argv += ["--concurrency=4,16,64", "--tokenizer", options.tokenizer]
        subprocess.run(argv, check=True, capture_output=True, env=os.environ | {"SLURMSERVE_HOME": home})
    gap_s = max(after.received_at - before.received_at for before, after in pairwise(timed.requests))
    print(f"The longest silence over three points, on a server that answers at once: {gap_s * 1000:.0f} ms")


def measure_many_streams(options, clients):
    with start_server(1.0, 1.0, processes=3) as url:
        each = run_client(options, "slurmserve", url, isl=1024, osl=25, concurrency=32768, requests=32768)
    print(f"32,768 streams: {each.peak_sockets:,} files open at once, {each.peak_mb:.0f} MB, {each.verdict}")


def main():
    cases = {
        case.__name__: case
        for case in (compare_throughput, compare_preparation, measure_point_gaps, measure_many_streams)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--sa-bench")
    parser.add_argument("--sa-bench-python", default=sys.executable)
    parser.add_argument("--vllm-rs")
    parser.add_argument("--runs", type=int, default=3, help="compare_throughput's runs of each client")
    parser.add_argument(
        "--shape",
        type=lambda text: LoadShape(*map(int, text.split(","))),
        action="append",
        help=f"a load for compare_throughput, as {','.join(LoadShape._fields)}",
    )
    parser.add_argument("--only", choices=cases, action="append")
    options = parser.parse_args()
    peers = {"vllm-rs": options.vllm_rs, "sa-bench": options.sa_bench}
    for name in options.only or cases:
        cases[name](options, ["slurmserve", *(peer for peer, path in peers.items() if path)])


if __name__ == "__main__":
    main()
