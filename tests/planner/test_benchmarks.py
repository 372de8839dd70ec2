import json

import pytest

from orchestrator.model.errors import SlurmserveError
from tests.support.planning import (
    DISAGGREGATED_ROLES,
    index_steps,
    make_recipe,
    parse_argv,
    plan_recipe,
    preview_recipe,
)

STEP_RANGE = {"start_step": 5, "stop_step": 8}


def plan_first_point(**keys):
    return preview_recipe(make_recipe(**keys)).benchmark.points[0]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("gsm8k", {"num-examples": "1319", "num-shots": "5", "max-tokens": "16384", "num-threads": "512"}),
        ("gpqa", {"num-examples": "198", "max-tokens": "32768", "repeat": "8", "num-threads": "128"}),
        ("mmlu", {"num-examples": "200", "max-tokens": "2048", "repeat": "8", "num-threads": "512"}),
        ("longbenchv2", {"eval-name": "longbench_v2", "max-context-length": "128000", "num-threads": "16"}),
    ],
)
def test_evaluations_have_srt_slurms_defaults(kind, expected):
    actual_flags = parse_argv(plan_first_point(benchmark={"type": kind}).step.argv)

    assert {name: actual_flags[name][0] for name in expected} == expected
    assert actual_flags["model"] == ["llama"]


def test_lm_eval_takes_the_recipes_tasks_flags_and_image():
    post_eval = {"tasks": ["a", "b"], "args": {"limit": 5, "model-args": "max_retries=1"}, "container_image": "/e.sqsh"}
    plan = preview_recipe(make_recipe(post_eval=post_eval), env={"RUN_EVAL": "true", "INFMAX_WORKSPACE": "/w"})

    point = plan.benchmark.points[-1]
    actual_flags = parse_argv(point.step.argv)
    assert (actual_flags["tasks"], actual_flags["limit"], point.required) == (["a,b"], ["5"], False)
    assert "num_concurrent=4," in actual_flags["model_args"][0] and actual_flags["model_args"][0].endswith(
        ",max_retries=1"
    )
    assert plan.images[point.step.container.image].reference == "/e.sqsh"


def test_a_threshold_makes_the_evaluation_after_a_benchmark_count():
    assert plan_recipe(make_recipe(policy={"min_score": 0.5}), env={"RUN_EVAL": "true"}).benchmark.points[-1].required


def test_a_forwarded_secret_stays_out_of_the_plan():
    env = {"EVAL_ONLY": "true", "SUITE": "x", "HF_TOKEN": "hunter2!"}
    plan = plan_recipe(make_recipe(post_eval={"passthrough_env": ["SUITE", "HF_TOKEN", "UNSET"]}), env=env)

    assert plan.benchmark.points[0].step.env["SUITE"] == "x"
    assert "hunter2!" not in repr(plan)


def test_aiperf_args_override_the_defaults():
    benchmark = {"type": "trace-replay", "trace_file": "/t.jsonl", "concurrencies": [4], "itl_threshold_ms": 7}
    argv = plan_first_point(benchmark=benchmark | {"aiperf_args": {"random_seed": 1}}).step.argv

    assert (argv.count("--random-seed"), parse_argv(argv)["random-seed"]) == (1, ["1"])
    assert parse_argv(argv)["goodput"] == ["time_to_first_token:2000 inter_token_latency:7"]


@pytest.mark.parametrize(("aiperf_args", "seeds"), [({}, ["42", "43"]), ({"random_seed": 7}, ["7", "8"])])
def test_each_point_of_a_trace_replay_has_its_own_seed(aiperf_args, seeds):
    benchmark = {"type": "trace-replay", "trace_file": "/t.jsonl", "concurrencies": [4, 8]}
    points = preview_recipe(make_recipe(benchmark=benchmark | {"aiperf_args": aiperf_args})).benchmark.points

    assert [parse_argv(point.step.argv)["random-seed"][0] for point in points] == seeds


def test_sglang_bench_fills_its_slots_with_fresh_prompts():
    benchmark = {"type": "sglang-bench", "isl": 8, "osl": 8, "concurrencies": [4, 512]}
    small, large = (
        parse_argv(point.step.argv) for point in preview_recipe(make_recipe(benchmark=benchmark)).benchmark.points
    )

    assert (small["num-prompts"], large["num-prompts"]) == (["128"], ["512"])
    assert small["seed"] != large["seed"]


@pytest.mark.parametrize(
    ("keys", "cluster", "is_sampled"),
    [
        ({}, {}, True),
        ({}, {"fake_gpus": True}, False),
        ({"engine": "mocker"}, {}, False),
        ({"telemetry": {"enabled": False}}, {}, False),
        ({"telemetry": {"enabled": True}}, {"fake_gpus": True}, True),
    ],
)
def test_power_is_sampled_wherever_real_gpus_work(keys, cluster, is_sampled):
    assert bool(plan_recipe(make_recipe(**keys), cluster).benchmark.instruments.power) == is_sampled


def test_each_worker_node_gets_an_exporter():
    telemetry = {"enabled": True, "required": True, "dcgm_exporter": {"container_image": "/dcgm.sqsh", "port": 9401}}
    plan = preview_recipe(make_recipe(roles=DISAGGREGATED_ROLES, telemetry=telemetry))

    exporters = {step.nodes[0]: step for step in plan.steps if step.argv[0] == "dcgm-exporter"}
    assert dict(plan.benchmark.instruments.power.exporter.urls) == {
        node: f"http://10.0.0.{node + 1}{exporters[node].argv[-1]}/metrics" for node in (0, 1)
    }
    assert all(step.critical for step in exporters.values())


@pytest.mark.parametrize("engine", ["sglang", "vllm", "trtllm"])
def test_nsys_wraps_each_engine_and_each_gets_its_own_step_range_settings(engine):
    plan = preview_recipe(make_recipe(engine=engine, profiling={"type": "nsys", "aggregated": STEP_RANGE}))

    worker, [capture] = index_steps(plan)["agg-0"], plan.benchmark.instruments.profiling.captures
    assert worker.argv[:2] == ("nsys", "profile") and not plan.policy.reuse
    assert parse_argv(worker.argv)["output"][0].startswith(f"/logs/{capture.files.removesuffix('*.nsys-rep')}")
    is_configured = {
        "sglang": capture.body.get("num_steps") == 3,
        "vllm": json.loads(parse_argv(worker.argv).get("profiler-config", ["{}"])[0]).get("max_iterations") == 3,
        "trtllm": worker.env.get("TLLM_PROFILE_START_STOP") == "5-8" and not capture.urls,
    }
    assert [name for name, matches in is_configured.items() if matches] == [engine]


def test_a_capture_can_be_of_one_rank():
    phase = STEP_RANGE | {"capture_scope": "selected", "worker_index": 1, "worker_rank": 1}
    plan = plan_recipe(
        make_recipe(roles={"agg": {"nodes": 4, "workers": 2}}, profiling={"type": "nsys", "aggregated": phase})
    )

    assert [step.name for step in plan.steps if step.argv[0] == "nsys"] == ["agg-1-r1"]
    assert plan.benchmark.instruments.profiling.captures[0].step == "agg-1"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"profiling": {"type": "torch"}}, "no steps of the aggregated workers"),
        ({"profiling": {"type": "nsys-time", "delay_secs": 1}}, "no span"),
        ({"profiling": {"type": "torch", "aggregated": STEP_RANGE}, "engine": "trtllm"}, "no torch profiler"),
        ({"telemetry": {"enabled": True, "storage_subdir": "../up"}}, "not a subdirectory"),
        ({"telemetry": {"enabled": True, "collect_interval_ms": 5000}}, "too few"),
        ({"benchmark": {"type": "router"}, "policy": {"search": {"max_p99_ttft_ms": 1}}}, "cannot drive"),
        ({"benchmark": {"type": "router", "prefix_ratios": [1.5]}}, "prefix_ratios"),
    ],
)
def test_what_cannot_be_measured_is_rejected(keys, message):
    with pytest.raises(SlurmserveError, match=message):
        plan_recipe(make_recipe(**keys))
