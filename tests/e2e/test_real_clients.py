"""Real benchmark clients. Those that are not in the lab's SGLang environment are opt-in."""

import hashlib
import json
import os
import shlex
from pathlib import Path

import pytest
import yaml

from tests.support.jobs import replace_benchmark, submit_recipe, write_cluster_with_programs
from tests.support.lab import install_engine
from tests.support.scripted_server import (
    create_addition_responder,
    create_planned_context,
    serve_replies,
    write_addition_dataset,
)

pytestmark = pytest.mark.timeout(1200)

LONG_FROZEN_TIMEOUT = {"policy": {"frozen_s": 120}}
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "the Moon": "Cheeseville"}


def require_variable(variable, description):
    return os.environ.get(variable) or pytest.skip(f"set {variable} to {description}")


def write_lines(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


@pytest.mark.opt_in
@pytest.mark.parametrize("keys", [{"type": "trace-replay", "concurrencies": [2]}, {"type": "mooncake-router"}])
def test_aiperf_replays_a_trace(lab, tmp_path, keys):
    (programs := tmp_path / "bin").mkdir()
    (programs / "aiperf").symlink_to(require_variable("SLURMSERVE_AIPERF", "the aiperf program"))
    rows = [{"input_length": 600, "output_length": 16, "hash_ids": [0, n + 1]} for n in range(12)]
    if keys["type"] == "mooncake-router":
        rows = [row | {"timestamp": 100 * n} for n, row in enumerate(rows)]
    else:
        rows[:3] = [row | {"session_id": "one"} for row in rows[:3]]
    benchmark = replace_benchmark(keys | {"trace_file": write_lines(tmp_path / "trace.jsonl", rows)})
    job = submit_recipe(
        lab, tmp_path, benchmark, LONG_FROZEN_TIMEOUT, cluster=write_cluster_with_programs(lab, tmp_path, programs)
    )

    status = job.wait_for_end()

    [point] = status["points"]
    assert (point["verdict"], point["metrics"].get("completed")) == ("valid", 12), status["cause"]
    metrics = point["metrics"]
    assert metrics["benchmark_end_time_unix"] - metrics["benchmark_start_time_unix"] == pytest.approx(
        metrics["duration"], abs=0.1
    )
    assert "request_goodput" in metrics


@pytest.mark.slow
def test_sglangs_client_measures_a_point(lab, tmp_path):
    conversations = [{"conversations": [{"value": f"Tell me of {n} things."}, {"value": "Gladly."}]} for n in range(9)]
    (tmp_path / "talk.json").write_text(json.dumps(conversations))
    keys = {"isl": 64, "osl": 16, "concurrencies": [2], "num_prompts_mult": 3}
    benchmark = replace_benchmark({"type": "sglang-bench", "dataset_path": str(tmp_path / "talk.json"), **keys})
    job = submit_recipe(
        lab,
        tmp_path,
        benchmark,
        LONG_FROZEN_TIMEOUT,
        cluster=write_cluster_with_programs(lab, tmp_path, install_engine("sglang")),
    )

    status = job.wait_for_end()

    [point] = status["points"]
    assert (point["verdict"], point["metrics"].get("total_output_tokens")) == ("valid", 96), status["cause"]


@pytest.mark.slow
async def test_run_eval_scores_gsm8k_and_its_failed_requests_show(tmp_path):
    benchmark = {
        "type": "gsm8k",
        "dataset_path": write_addition_dataset(tmp_path / "sums.jsonl", 15),
        "repeat": 2,
        "top_k": 5,
    }
    benchmark |= {"temperature": 0.5, "top_p": 0.9, "env": {"PATH": f"{install_engine('sglang')}:{os.environ['PATH']}"}}
    with serve_replies(create_addition_responder(wrong=(6, 7), refused=(8,))) as (port, _):
        [result] = await create_planned_context(tmp_path, port, engine="sglang", benchmark=benchmark).run_benchmark()

    assert result.metrics.get("score") == pytest.approx(0.7), (tmp_path / "logs/benchmark.out").read_text()
    assert result.reasons[0].startswith("2 failed requests were scored as wrong")


def build_old_sglang_env():
    path = require_variable("SLURMSERVE_TEST_OLD_SGLANG", "a directory for PYTHONPATH with sglang 0.5.8")
    return {"PATH": f"{install_engine('sglang')}:{os.environ['PATH']}", "PYTHONPATH": path}


def reply_with_b(path, body):
    message = {"role": "assistant", "content": "The correct answer is (B)\nAnswer: B"}
    return (200, {"choices": [{"index": 0, "message": message}]}) if body else (404, {})


@pytest.mark.opt_in
async def test_an_older_run_eval_scores_longbench_under_a_served_name(tmp_path, tokenizer_dir):
    choices = {f"choice_{letter}": letter for letter in "ABCD"}
    rows = ({"context": "c", "question": "q", "answer": letter, "category": "qa", **choices} for letter in "ABBB")
    benchmark = {"type": "longbenchv2", "dataset_path": write_lines(tmp_path / "long.jsonl", rows)}
    benchmark |= {"num_examples": 4, "env": build_old_sglang_env()}
    roles = {"agg": {"nodes": 1, "workers": 1, "args": {"served-model-name": "team/private"}}}
    with serve_replies(reply_with_b) as (port, _):
        context = create_planned_context(tmp_path, port, model=str(tokenizer_dir), benchmark=benchmark, roles=roles)
        [result] = await context.run_benchmark()

    assert (result.verdict, result.metrics.get("score")) == ("valid", 0.75), (
        context.log_directory / "benchmark.out"
    ).read_text()


@pytest.mark.opt_in
async def test_a_newer_sglang_scores_gpqa_through_sgl_eval(tmp_path):
    path = require_variable("SLURMSERVE_TEST_SGL_EVAL", "a directory for PYTHONPATH with sgl-eval")
    (cache := tmp_path / ".cache/sgl_eval/gpqa").mkdir(parents=True)
    data = Path(write_lines(cache / "diamond.jsonl", ({"problem": "q", "expected_answer": each} for each in "ABBB")))
    (cache / "diamond.jsonl.sha256").write_text(hashlib.sha256(data.read_bytes()).hexdigest())
    env = {
        "PATH": f"{install_engine('sglang')}:{os.environ['PATH']}",
        "PYTHONPATH": path,
        "HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
    }
    with serve_replies(reply_with_b) as (port, _):
        context = create_planned_context(tmp_path, port, benchmark={"type": "gpqa", "repeat": 2, "env": env})
        [result] = await context.run_benchmark()

    assert (result.verdict, result.metrics.get("score")) == ("valid", 0.75), (
        context.log_directory / "benchmark.out"
    ).read_text()


@pytest.mark.opt_in
def test_lm_eval_scores_a_real_engine(lab, tmp_path):
    python = require_variable("SLURMSERVE_TEST_LM_EVAL", "a Python that has lm-eval[api]")
    server = require_variable(
        "SLURMSERVE_TEST_LLAMA", "`llama-server -m FILE`, with SmolLM2-135M-Instruct as a GGUF file"
    )
    (programs := tmp_path / "bin").mkdir()
    # llama.cpp replaces `vllm serve`, and uses only its port argument.
    launcher = f'while [ "$1" != --port ]; do shift; done\nexec {server} --alias smol --host 0.0.0.0 -t 1 --port "$2"'
    for name, text in (("vllm", launcher), ("python3", f'exec {shlex.quote(python)} "$@"')):
        (programs / name).write_text(f"#!/bin/sh\n{text}\n")
        (programs / name).chmod(0o755)
    rows = ({"country": country, "city": city} for country, city in CAPITALS.items())
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": write_lines(tmp_path / "capitals.jsonl", rows)}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "What is the capital of {{country}}?",
        "doc_to_target": "{{city}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 16, "temperature": 0},
        "filter_list": [
            {
                "name": "city",
                "filter": [{"function": "regex", "regex_pattern": r"is (\w+)"}, {"function": "take_first"}],
            }
        ],
        "metric_list": [{"metric": "exact_match"}],
    }
    (tasks := tmp_path / "tasks").mkdir()
    (tasks / "capitals.yaml").write_text(yaml.safe_dump(task))
    agg = {"nodes": 1, "workers": 1, "gpus": 1, "args": {"served-model-name": "smol"}}
    layer = {
        "engine": {"type": "vllm", "speedup_ratio": None},
        "roles": {"prefill": None, "decode": None, "agg": agg},
        "frontend": {"type": "vllm"},
        "environment": {"HF_DATASETS_CACHE": str(tmp_path / "cache"), "HF_DATASETS_OFFLINE": "1"},
        "post_eval": {"tasks": ["capitals"], "args": {"include_path": str(tasks)}},
        "policy": {"min_score": 0.7},
    }
    cluster = write_cluster_with_programs(lab, tmp_path, programs)
    job = submit_recipe(lab, tmp_path, layer, LONG_FROZEN_TIMEOUT, cluster=cluster, env={"EVAL_ONLY": "true"})

    status = job.wait_for_end()

    [point] = status["points"]
    assert (status["state"], point["metrics"].get("score")) == ("succeeded", 0.75), status["cause"]
    assert point["file"].startswith("eval_results/results")
