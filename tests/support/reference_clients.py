"""The command lines of the real sa-bench, aiperf and vllm-rs, for comparisons with our load generator."""

import json
import os
from pathlib import Path

import pytest


def require_variable(variable):
    """Return the value of the environment `variable`, or skip the test."""
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


def build_sa_bench_argv(python, directory, url, tokenizer, *, isl, osl, concurrency, requests, result, extra=()):
    """As srt-slurm's bench.sh runs its measured pass."""
    return [
        *(python, Path(directory, "benchmark_serving.py"), "--base-url", url, "--model", "m"),
        *("--tokenizer", tokenizer, "--backend", "dynamo", "--endpoint", "/v1/completions", "--disable-tqdm"),
        *("--dataset-name", "random", "--random-input-len", str(isl), "--random-output-len", str(osl)),
        *("--random-range-ratio", "0.8", "--num-prompts", str(requests), "--ignore-eos"),
        *("--max-concurrency", str(concurrency), "--percentile-metrics", "ttft,tpot,itl,e2el"),
        *("--use-chat-template", "--save-result", "--result-dir", result.parent),
        *("--result-filename", result.name, *extra),
    ]


def build_aiperf_argv(aiperf, url, tokenizer, *, isl, osl, concurrency, requests, directory, extra=()):
    return [
        *("env", "-u", "HF_HUB_OFFLINE", aiperf, "profile", "--model", "m", "--tokenizer", tokenizer),
        *("--url", url, "--endpoint-type", "completions", "--streaming", "--isl", str(isl), "--osl", str(osl)),
        *("--concurrency", str(concurrency), "--request-count", str(requests), "--ui-type", "none"),
        *("--extra-inputs", "ignore_eos:true", "--no-gpu-telemetry", "--no-server-metrics"),
        *("--artifact-dir", directory, *extra),
    ]


def build_vllm_rs_argv(vllm_rs, url, tokenizer, *, isl, osl, concurrency, requests, result):
    """Its lengths are symmetric around a mean, so 0.9 and 1/9 give sa-bench's range of 0.8 to 1 times the length."""
    return [
        *(vllm_rs, "bench", "serve", "--base-url", url, "--model", "m", "--tokenizer", tokenizer, "--ignore-eos"),
        *("--random-input-len", str(round(0.9 * isl)), "--random-output-len", str(round(0.9 * osl))),
        *("--random-range-ratio", str(1 / 9), "--num-prompts", str(requests), "--max-concurrency", str(concurrency)),
        *("--percentile-metrics", "ttft,tpot,itl,e2el", "--no-steady-state", "--disable-tqdm"),
        *("--save-result", "--save-detailed", "--result-dir", result.parent, "--result-filename", result.name),
    ]


def read_aiperf_summary(directory):
    return json.loads(Path(directory, "profile_export_aiperf.json").read_text())
