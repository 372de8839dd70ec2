import json
import os
import sys
from pathlib import Path

import pytest

from orchestrator.in_image.few_shot_gsm8k import parse_final_number
from tests.support.scripted_server import (
    create_addition_responder,
    create_planned_context,
    serve_replies,
    write_addition_dataset,
)

PATH = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
LM_EVAL = {
    "results": {
        "gsm8k": {"exact_match,flexible-extract": 0.95, "exact_match,strict-match": 0.9, "alias": "gsm8k"},
        "mmlu": {"acc,none": 0.8, "acc_stderr,none": float("nan")},
        "mmlu_law": {"acc,none": 0.1},
    },
    "group_subtasks": {"mmlu": ["mmlu_law"], "gsm8k": []},
    "configs": {},
}


async def run_gsm8k(directory, reply, *, policy=None, **keys):
    benchmark = {
        "type": "gsm8k",
        "dataset_path": write_addition_dataset(directory / "sums.jsonl", 12),
        "num_shots": 2,
        "env": PATH,
    }
    with serve_replies(reply) as (port, requests):
        context = create_planned_context(directory, port, benchmark=benchmark | keys, policy=policy or {})
        [result] = await context.run_benchmark()
    return result, [body for path, body in requests if path == "/v1/completions"], context.log_directory


@pytest.mark.parametrize(
    ("text", "number"),
    [("so 3 + 4 = 7\n#### 1,234\n\n5", 1234), ("is -5.", -5), ("10-3", 3), ("$18.00", 18), ("none", None)],
)
def test_the_answer_is_the_final_number(text, number):
    assert parse_final_number(text) == number


async def test_gsm8k_scores_every_question_but_its_worked_examples(tmp_path):
    result, requests, log_directory = await run_gsm8k(
        tmp_path, create_addition_responder(wrong=(0, 5, 6)), repeat=2, top_k=3
    )

    assert (result.verdict, result.metrics["score"], result.file) == ("valid", 0.8, "accuracy/gsm8k.json")
    assert len(requests) == 20 and {body["seed"] for body in requests} == {42, 43}
    assert all(body["prompt"].count("Question:") == 3 for body in requests)
    assert requests[0].items() >= {"model": "llama", "max_tokens": 256, "temperature": 0, "top_k": 3}.items()
    assert len((log_directory / "accuracy/gsm8k_samples.jsonl").read_text().splitlines()) == 20


@pytest.mark.parametrize(("least", "verdict"), [(0.9, "valid"), (0.91, "invalid")])
async def test_a_score_below_the_threshold_is_invalid(tmp_path, least, verdict):
    result, _, _ = await run_gsm8k(tmp_path, create_addition_responder(wrong=(5,)), policy={"min_score": least})

    assert (result.verdict, result.metrics["score"], result.required) == (verdict, 0.9, True)


async def test_a_failed_request_is_not_just_a_wrong_answer(tmp_path):
    result, _, log_directory = await run_gsm8k(tmp_path, create_addition_responder(refused=(4,)))

    assert "1 of 10 requests failed (1 x HTTP 400" in result.reasons[0]
    assert not (log_directory / "accuracy/gsm8k.json").exists()


async def test_a_data_set_may_come_from_windows_and_a_bad_line_is_named(tmp_path):
    data = Path(write_addition_dataset(tmp_path / "mine.jsonl", 3))
    data.write_bytes(b"\xef\xbb\xbf" + data.read_bytes().replace(b"}\n", b"}\r\n") + b'{"question": "x"}\r\n')

    result, requests, log_directory = await run_gsm8k(tmp_path, create_addition_responder(), dataset_path=str(data))

    assert (result.verdict, requests) == ("invalid", [])
    assert (log_directory / "benchmark.out").read_text().startswith(f"Error: {data}:4 needs")


async def run_evaluation(directory, **keys):
    with serve_replies(create_addition_responder()) as (port, _):
        context = create_planned_context(directory, port, **{"benchmark": {"type": "lm-eval"}, **keys})
        return (await context.run_benchmark())[-1], context.log_directory, port


async def test_a_workspace_evaluates_with_its_own_library(tmp_path):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "given.json").write_text(json.dumps(LM_EVAL))
    (tmp_path / "results_stale.json").write_text(json.dumps(LM_EVAL))
    os.utime(tmp_path / "results_stale.json", (0, 0))
    (tmp_path / "benchmarks/benchmark_lib.sh").write_text(
        'run_eval() { echo "$*"; cp given.json results_1.json; touch samples_1.jsonl; }\n'
        'append_lm_eval_summary() { echo "$MODEL_NAME $CONC $TP $EP_SIZE $DECODE_DP_ATTENTION" > meta_env.json; }\n'
    )
    env = {"INFMAX_WORKSPACE": str(tmp_path), "EVAL_ONLY": "true", "PREFILL_TP": "8", "DECODE_DP_ATTN": "true"}

    result, log_directory, port = await run_evaluation(tmp_path, env=env, benchmark={"concurrencies": [4, 32, 8]})

    assert result.verdict == "valid"
    assert {name: value for name, value in result.metrics.items() if "score" in name} == {
        "score": 0.8,
        "score_gsm8k": 0.9,
        "score_mmlu": 0.8,
    }
    assert sorted(os.listdir(log_directory / "eval_results")) == ["meta_env.json", "results_1.json", "samples_1.jsonl"]
    assert (log_directory / "eval.out").read_text() == f"--framework lm-eval --port {port}\n"
    assert (log_directory / "eval_results/meta_env.json").read_text() == "llama 32 8 1 true\n"


async def test_a_command_that_gives_no_score_cannot_meet_a_threshold(tmp_path):
    command = {"command": ["echo", "{endpoint}", "$HOME"]}

    result, log_directory, port = await run_evaluation(tmp_path, post_eval=command, policy={"min_score": 0.5})

    assert result.reasons == ("it gave no score to compare with policy.min_score",)
    assert (log_directory / "eval.out").read_text() == f"http://127.0.0.1:{port} $HOME\n"


async def test_a_custom_commands_score_is_invalid_under_synthetic_acceptance(tmp_path):
    (tmp_path / "given.json").write_text(json.dumps(LM_EVAL))
    benchmark = {"type": "custom", "command": f"cp {tmp_path}/given.json $SLURMSERVE_LOGS/results.json"}

    result, log_directory, _ = await run_evaluation(
        tmp_path, benchmark=benchmark, environment={"SGLANG_SIMULATE_ACC_LEN": "3"}
    )

    assert "synthetic acceptance" in result.reasons[0]
    assert not (log_directory / "results.json").exists()


async def test_sglangs_client_is_validated_by_its_lengths_and_errors(tmp_path):
    written = {
        "completed": 3,
        "total_output_tokens": 18,
        "request_rate": float("inf"),
        "mean_e2e_latency_ms": 5.0,
        "output_lens": [8, 0, 2, 8],
        "errors": ["", "Traceback\nBad Request", "", ""],
    }
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang/bench_serving.py").write_text(
        f"import sys\nopen(sys.argv[sys.argv.index('--output-file') + 1], 'w').write({json.dumps(written)!r})"
    )
    benchmark = {"type": "sglang-bench", "isl": 8, "osl": 8, "concurrencies": [2]}

    result, _, _ = await run_evaluation(tmp_path, benchmark=benchmark | {"env": PATH | {"PYTHONPATH": str(tmp_path)}})

    assert result.reasons == ("1 of 4 requests failed (1 x Bad Request)", "1 of 4 outputs were cut short")
    assert result.metrics["mean_e2el_ms"] == 5


async def test_a_missing_trace_is_named_before_anything_is_installed(tmp_path):
    benchmark = {"type": "trace-replay", "trace_file": "/no/trace.jsonl", "concurrencies": [1], "env": PATH}

    result, log_directory, _ = await run_evaluation(tmp_path, benchmark=benchmark)

    assert result.verdict == "invalid"
    assert (log_directory / "benchmark.out").read_text().startswith("Error: there is no trace at /no/trace.jsonl")
