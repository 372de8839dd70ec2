"""`compare --max-regression` passes only what it can show, whatever the sources and names of the two sides."""

import json
import random
import shutil

import pytest
from click.testing import CliRunner

from orchestrator.cli.command_group import slurmserve
from tests.report.test_compare import run_compare
from tests.support.outputs import (
    build_aiperf_summary,
    build_recipe,
    build_result,
    write_bench_output,
    write_job_directory,
    write_json,
    write_srt_slurm_job,
)

SOURCES_WITH_RECIPES = ("srt-slurm", "custom", "job", "resumed job")
SOURCES = (*SOURCES_WITH_RECIPES, "bench", "aiperf", "loose files")


def run_gate(a, b):
    """Return the failures, which must agree with the exit status."""
    invocation = run_compare(a, b, "--max-regression", 3, "--json")
    failures = json.loads(invocation.stdout)["failures"]
    assert invocation.exit_code == int(bool(failures))
    return failures


def write_side(root, variants, source, rng, prefix):
    """`variants` gives each variant's base TPOT by concurrency. Order and file names are random."""
    for variant, tpots in rng.sample(sorted(variants.items()), len(variants)):
        name, loads = prefix + variant, rng.sample(sorted(tpots.items()), len(tpots))
        config = build_recipe(name, env={"VARIANT": variant}, image=f"engine:{root.name}")
        results = [build_result(concurrency, base_ms=tpot) for concurrency, tpot in loads]
        path = root / (str(rng.getrandbits(40)) if source in SOURCES_WITH_RECIPES else name)
        if source == "srt-slurm":
            write_srt_slurm_job(path, config, results)
        elif source.endswith("job"):
            write_job_directory(path, config, results, inherited_count=rng.randint(1, 3) * (source != "job"))
        elif source == "bench":
            write_bench_output(path, results)
        elif source == "aiperf":
            for concurrency, tpot in loads:
                summary = build_aiperf_summary(concurrency, base_ms=tpot)
                write_json(path / f"{rng.getrandbits(40)}/profile_export_aiperf.json", summary)
        else:
            directory = write_srt_slurm_job(path, config, []) / "logs" if source == "custom" else path
            for each in results:
                write_json(directory / f"{rng.getrandbits(40)}.json", each)
    return root


@pytest.mark.parametrize("seed", range(60))
def test_equal_sides_pass_and_a_fault_in_any_point_fails(tmp_path, seed):
    rng = random.Random(seed)
    variants = {
        f"tp{index}": {each: rng.uniform(5, 50) for each in rng.sample([1, 2, 4, 8], rng.randint(1, 3))}
        for index in range(rng.randint(1, 4))
    }
    source_a, source_b = rng.choice(SOURCES), rng.choice(SOURCES)
    can_rename = len(variants) == 1 or {source_a, source_b} <= set(SOURCES_WITH_RECIPES)
    prefix_b = rng.choice(["old_", "new_"]) if can_rename else "old_"
    baseline = write_side(tmp_path / "a", variants, source_a, rng, "old_")
    assert run_gate(baseline, write_side(tmp_path / "equal", variants, source_b, rng, prefix_b)) == []

    for variant, tpots in variants.items():
        for concurrency, tpot in tpots.items():
            slower = variants | {variant: tpots | {concurrency: tpot * rng.uniform(1.1, 3)}}
            root = write_side(tmp_path / f"slow-{variant}-{concurrency}", slower, source_b, rng, prefix_b)
            assert any(f"concurrency {concurrency}: " in failure for failure in run_gate(baseline, root))

    variant = rng.choice(sorted(variants))
    extended = variants | {variant: variants[variant] | {16: 9.0}}
    root = write_side(tmp_path / "extended", extended, source_b, rng, prefix_b)
    assert run_gate(baseline, root) and run_gate(root, baseline)


def test_sweeps_with_neither_a_name_nor_a_setting_in_common_do_not_match(tmp_path):
    for side, names in ("a", "pq"), ("b", "rs"):
        for name in names:
            write_srt_slurm_job(tmp_path / side / name, build_recipe(name, env={"VARIANT": name}), [build_result(8)])
    assert "p 1024/1024 at concurrency 8 is only in A" in run_gate(tmp_path / "a", tmp_path / "b")


def test_variants_that_share_a_name_are_matched_by_their_settings(tmp_path):
    for side, tpots in ("a", (8, 20)), ("equal", (8, 20)), ("b", (20, 20)):
        for index, tpot in enumerate(tpots):
            config = build_recipe("same", env={"TP": str(index)})
            write_srt_slurm_job(tmp_path / side / str(index), config, [build_result(8, base_ms=tpot)])
    assert run_gate(tmp_path / "a", tmp_path / "equal") == []
    assert "(environment.TP=0): Output tok/s/GPU changed" in run_gate(tmp_path / "a", tmp_path / "b")[0]


GOOD, SLOW, INVALID = ([build_result(8)], [build_result(8, base_ms=20)], [build_result(8, failed=1, verdict="invalid")])


@pytest.mark.parametrize(
    ("older", "newer", "expected_failure"),
    [
        (GOOD, INVALID, "is invalid in B"),
        (GOOD, [], "has no results in B"),
        (GOOD, SLOW, "changed by"),
        (SLOW, GOOD, "is ambiguous"),
        (INVALID, GOOD, None),
        ([], GOOD, None),
        (GOOD, [build_result(8, base_ms=8.1)], None),
    ],
)
def test_reruns_of_a_variant(tmp_path, older, newer, expected_failure):
    baseline = write_job_directory(tmp_path / "a", build_recipe("v"), GOOD)
    for name, results, created_at in ("z", older, 10.0), ("y", newer, 20.0):
        state = "failed" if results in ([], INVALID) else "succeeded"
        write_job_directory(tmp_path / "b" / name, build_recipe("v"), results, created_at=created_at, state=state)
    failures = run_gate(baseline, tmp_path / "b")
    assert expected_failure in " ".join(failures) if expected_failure else failures == []


def test_a_directory_with_reruns_equals_its_copy(tmp_path):
    for name, results in enumerate((GOOD, SLOW)):
        write_srt_slurm_job(tmp_path / "a" / str(name), build_recipe("v"), results)
    assert run_gate(tmp_path / "a", shutil.copytree(tmp_path / "a", tmp_path / "b")) == []


def test_reruns_without_times_never_excuse_an_invalid_one(tmp_path):
    write_srt_slurm_job(tmp_path / "b/1", build_recipe("v"), [build_result(8, failed=1)])
    write_srt_slurm_job(tmp_path / "b/2", build_recipe("v"), GOOD)
    assert "is invalid in B" in run_gate(tmp_path / "b/2", tmp_path / "b")[0]


def test_only_the_last_run_into_a_bench_output_counts(tmp_path):
    baseline = write_bench_output(tmp_path / "a", GOOD)
    output = write_bench_output(tmp_path / "b", GOOD)
    (output / "results_concurrency_8.json").rename(output / "earlier_results_concurrency_8.json")
    write_bench_output(output, [INVALID[0] | {"benchmark_end_time_unix": 20, "reasons": ["a timeout"]}])
    assert run_gate(baseline, output)[0] == "1024/1024 at concurrency 8 is invalid in B: a timeout"
    write_bench_output(output, [build_result(8, benchmark_end_time_unix=30)])
    assert run_gate(baseline, output) == []


@pytest.mark.parametrize(
    ("changes", "expected_failure"),
    [
        ({"median_tpot_ms": 0.0}, "replies were not streamed"),
        ({"median_tpot_ms": None}, "Tok/s/user was not measured in B"),
        ({"request_rate": 2.5}, "(2.5 requests/s) is only in B"),
        ({"total_input_tokens": 20 * 100}, "has inputs of 1,024 tokens in A and of 100 in B"),
        ({"mocker": True}, "on a mocker in B only"),
    ],
)
def test_another_measurement_is_no_counterpart(tmp_path, changes, expected_failure):
    baseline = write_srt_slurm_job(tmp_path / "a", build_recipe("v"), GOOD)
    assert expected_failure in " ".join(run_gate(baseline, write_json(tmp_path / "b.json", GOOD[0] | changes)))


def test_results_that_do_not_give_their_load_are_ambiguous(tmp_path):
    path = write_json(tmp_path / "profile_export_aiperf.json", build_aiperf_summary(8, input_config={}))
    assert "neither a concurrency nor a request rate" in run_gate(path, path)[0]


def test_a_job_that_failed_after_its_points_fails_the_gate(tmp_path):
    baseline = write_job_directory(tmp_path / "a", build_recipe("v"), GOOD)
    failed = write_job_directory(tmp_path / "b", build_recipe("v"), GOOD, state="failed")
    assert run_gate(baseline, failed) == [f"v ({failed}) is incomplete in B"]


@pytest.mark.parametrize(("best", "expected_failures"), [(12, []), (6, ["search: Best concurrency changed by -25.0%"])])
def test_a_search_is_compared_by_its_best_concurrency(tmp_path, best, expected_failures):
    for side, best_concurrency in ("a", 8), ("b", best):
        path = (
            write_job_directory(tmp_path / side, build_recipe("v"), [build_result(4), build_result(best_concurrency)])
            / "job.json"
        )
        record = json.loads(path.read_text())
        record["points"] = [trial | {"required": False} for trial in record["points"]]
        record["points"].append(
            {
                "point": "s",
                "verdict": "valid",
                "concurrency": best_concurrency,
                "metrics": {"best_concurrency": best_concurrency},
            }
        )
        write_json(path, record)
    assert run_gate(tmp_path / "a", tmp_path / "b") == expected_failures


@pytest.mark.parametrize(
    ("config", "expected_failure"),
    [
        (build_recipe("v", model="glm5-nvfp4"), "the model is glm5-fp8 in A and glm5-nvfp4 in B"),
        (build_recipe("v", random_range_ratio=1.0), "benchmark.random_range_ratio"),
        (build_recipe("v", use_chat_template=False), "benchmark.use_chat_template"),
        (build_recipe("v", env={"SGLANG_SIMULATE_ACC_LEN": "3"}), "SIMULATE_ACC_LEN is unset in A and 3 in B"),
        (build_recipe("v", model="/lustre/models/GLM5-FP8/"), None),
        (build_recipe("v", model="hf:zai-org/glm5-fp8"), None),
        (build_recipe("v", model="/hub/models--zai-org--GLM5-FP8/snapshots/0a1b"), None),
        (build_recipe("v", seed=7, num_warmup_mult=1, image="engine:2.0", env={"FLAG": "1"}), None),
    ],
)
@pytest.mark.parametrize("write_run", [write_srt_slurm_job, write_job_directory])
def test_another_model_or_workload_fails_unless_allowed(tmp_path, write_run, config, expected_failure):
    a, b = write_run(tmp_path / "a", build_recipe("v"), GOOD), write_run(tmp_path / "b", config, GOOD)
    failures = run_gate(a, b)
    assert expected_failure in " ".join(failures) if expected_failure else failures == []
    assert run_compare(a, b, "--max-regression", 3, "--allow-incomparable").exit_code == 0


@pytest.mark.parametrize(
    ("changes", "load", "expected_failure"),
    [
        ({"model_id": "tiny"}, {}, "the model is served-model in A and tiny in B"),
        ({}, {"dataset_path": "/a/code.jsonl"}, "the data set is /a/chat.jsonl in A and /a/code.jsonl in B"),
        ({}, {"endpoint": "chat"}, "endpoint is completions in A and chat in B"),
        ({}, {"agentic": {"turns": 2}}, "turns is 8 in A and 2 in B"),
        ({}, {"dataset_path": "/b/chat.jsonl"}, None),
    ],
)
def test_bench_outputs_must_share_model_and_workload(tmp_path, changes, load, expected_failure):
    base = {"dataset_path": "/a/chat.jsonl", "endpoint": "completions", "agentic": {"turns": 8}}
    baseline = write_bench_output(tmp_path / "a", GOOD, **base)
    failures = run_gate(baseline, write_bench_output(tmp_path / "b", [GOOD[0] | changes], **base | load))
    assert expected_failure in " ".join(failures) if expected_failure else failures == []


def test_a_recipe_and_a_bench_output_must_share_the_range_ratio(tmp_path):
    baseline = write_srt_slurm_job(tmp_path / "a", build_recipe("v"), GOOD)
    assert run_gate(baseline, write_bench_output(tmp_path / "equal", GOOD, range_ratio=0.8)) == []
    failures = run_gate(baseline, write_bench_output(tmp_path / "b", GOOD, range_ratio=0.5))
    assert "range_ratio is 0.8 in A and 0.5 in B" in failures[0]
    fixed = write_srt_slurm_job(tmp_path / "fixed", build_recipe("v", random_range_ratio=1), GOOD)
    assert run_gate(fixed, write_bench_output(tmp_path / "fixed-bench", GOOD, range_ratio=1.0)) == []


def test_latency_is_gated_when_a_request_rate_fixes_the_throughput(tmp_path):
    base = build_result(8, request_rate=2.0)
    queued = base | {"median_ttft_ms": 5000.0, "median_e2el_ms": base["median_e2el_ms"] + 4826}
    failures = run_gate(write_json(tmp_path / "a.json", base), write_json(tmp_path / "b.json", queued))
    assert "E2EL p50 ms changed by +52.6%" in failures[0]


def test_more_failed_requests_are_a_regression_even_where_the_policy_allows_them(tmp_path):
    a, b = (write_json(tmp_path / f"{count}.json", build_result(8, failed=count)) for count in (0, 4))
    invocation = run_compare(a, b, "--max-regression", 3, "--max-failed-share", 0.5)
    assert invocation.exit_code == 1
    assert "20.0% of the requests failed in B, and 0.0% in A" in invocation.stdout


@pytest.mark.parametrize(("base_ms", "passes"), [(8.02, True), (12, False)])
def test_files_whose_names_differ_only_in_a_timestamp_are_reruns(tmp_path, base_ms, passes):
    for side, day, tpots in ("a", 1, (8, 8.01)), ("b", 2, (base_ms, 8.03)):
        for hour, tpot in enumerate(tpots):
            name = f"vllm-infqps-concurrency8-m-2026090{day}-1{hour}0000.json"
            write_json(tmp_path / side / name, build_result(8, base_ms=tpot))
    assert (run_gate(tmp_path / "a", tmp_path / "b") == []) == passes


@pytest.mark.parametrize("name", ["input", "output"])
def test_equal_labels_do_not_excuse_shorter_measured_lengths(tmp_path, name):
    baseline = write_bench_output(tmp_path / "a", GOOD)
    shorter = write_bench_output(tmp_path / "b", [build_result(8, **{f"total_{name}_tokens": 20 * 500})])
    assert f"has {name}s of 1,024 tokens in A and of 500 in B" in run_gate(baseline, shorter)[0]


def test_each_data_set_has_its_own_frontier(tmp_path):
    for name, base_ms in ("short", 8), ("long", 20):
        results = [build_result(8, base_ms=base_ms, gpus=8)]
        write_bench_output(tmp_path / name, results, dataset_path=f"/data/{name}.jsonl")
    invocation = CliRunner().invoke(slurmserve, ["report", str(tmp_path), "--json"], catch_exceptions=False)
    assert [json.loads(line)["frontier"] for line in invocation.stdout.splitlines()] == [True, True]
