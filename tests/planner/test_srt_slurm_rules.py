"""Rules of srt-slurm's launch that its recipes rely on, and that none of the shared recipes exercises."""

import pytest

from orchestrator.engines.errors import PlanError
from orchestrator.model.secrets import MASK
from tests.support.planning import (
    DISAGGREGATED_ROLES,
    index_steps,
    make_agg_roles,
    make_recipe,
    parse_argv,
    plan_recipe,
    preview_recipe,
)

CUSTOM_BENCHMARK = {"type": "custom", "command": "true"}
TRTLLM_SERVE = {"engine": "trtllm", "frontend": {"type": "trtllm_serve"}, "roles": DISAGGREGATED_ROLES}
SNAPSHOT = f"/hub/models--org--llama/snapshots/{'a' * 40}"


def get_client_env(plan):
    return plan.benchmark.points[0].step.env


def test_services_routers_and_evaluations_inherit_the_recipes_environment():
    recipe = make_recipe(
        **TRTLLM_SERVE,
        environment={"A": "recipe", "B": "recipe", "MY_API_KEY": "abc"},
        services=[{"name": "s", "command": ["x"], "env": {"B": "own"}}, {"name": "etcd", "type": "etcd"}],
        post_eval={"command": ["evaluate"]},
    )
    steps = {step.name: step for step in preview_recipe(recipe, env={"RUN_EVAL": "true"}).all_steps}

    inherited = {"A": "recipe", "B": "recipe", "MY_API_KEY": MASK}
    assert steps["frontend-0"].inherited_env == steps["eval"].inherited_env == inherited
    assert (steps["service-s"].all_env["A"], steps["service-s"].all_env["B"]) == ("recipe", "own")
    assert "A" not in steps["frontend-0"].env | steps["etcd"].all_env


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "/images/engine.sqsh"),
        (TRTLLM_SERVE, "/images/engine.sqsh"),
        ({"frontend": {"type": "smg"}}, "/router.sqsh"),
    ],
)
def test_only_a_separate_router_has_an_image_of_its_own(keys, expected):
    frontend = keys.get("frontend", {}) | {"container_image": "/router.sqsh"}
    plan = plan_recipe(make_recipe(**keys | {"frontend": frontend}))

    assert plan.images[index_steps(plan)["frontend-0"].container.image].reference == expected
    assert any("container_image` has no effect" in text for text in plan.warnings) == (expected != "/router.sqsh")


def test_a_client_of_atomesh_is_told_of_each_leader_and_of_every_ranks_metrics():
    prefill = {
        "nodes": 1,
        "workers": 1,
        "gpus": 2,
        "args": {"data-parallel-size": 2, "data-parallel-external-lb": True},
    }
    recipe = make_recipe(
        engine={"type": "vllm", "connector": "mooncake"},
        frontend={"type": "atomesh"},
        roles=DISAGGREGATED_ROLES | {"prefill": prefill},
        benchmark=CUSTOM_BENCHMARK,
    )
    env = get_client_env(preview_recipe(recipe))

    assert (env["SRT_PREFILL_IPS"], env["AIPERF_SERVER_METRICS_URLS"].count("10.0.0.1")) == ("10.0.0.1", 2)


@pytest.mark.parametrize(
    ("args", "tp"), [({"data-parallel-size": 2}, "4"), ({"data-parallel-size": 4, "data-parallel-size-local": 1}, "8")]
)
def test_atoms_local_data_parallel_ranks_share_its_gpus(args, tp):
    plan = plan_recipe(make_recipe(engine="atom", frontend={"type": "atomesh"}, roles=make_agg_roles(args=args)))

    assert index_steps(plan)["agg-0"].argv[3:5] == ("-tp", tp)


@pytest.mark.parametrize(
    ("version", "snapshot", "expected"),
    [("1.7.1", None, "@{model}"), ("1.7.1", SNAPSHOT, "org/llama"), ("1.6.0.dev20261010", None, "org/llama")],
)
def test_a_trtllm_sidecar_gets_the_hub_id_where_it_may_register_it(version, snapshot, expected):
    recipe = make_recipe(
        engine={"type": "trtllm", "served_model_name": "org/llama"},
        model={"path": "hf:org/llama", "hf_snapshot_path": snapshot},
        dynamo={"sidecar": True, "source": {"pypi": version}},
    )
    steps = index_steps(plan_recipe(recipe))

    assert parse_argv(steps["agg-0-sidecar"].argv)["model-path"] == [expected]
    assert (snapshot or "@{model}") in steps["agg-0"].argv


def test_a_staged_model_is_loaded_from_its_own_path_which_every_container_has():
    steps = index_steps(preview_recipe(make_recipe(model={"stage_dir": "/raid"})))

    assert parse_argv(steps["agg-0"].argv)["model-path"] == ["/raid/llama"]
    sources = [
        {mount.target: mount.source for mount in steps[name].container.mounts} for name in ("agg-0", "frontend-0")
    ]
    assert [mounts["/raid/llama"] for mounts in sources] == ["/raid/llama", "/models/llama"]


@pytest.mark.parametrize(("path", "expected"), [("llama", "/models/llama"), ("unused", None), ("hf:org/llama", None)])
def test_a_job_without_workers_mounts_a_local_model(path, expected):
    service = {"name": "s", "command": ["x"], "nodes": 1}
    recipe = make_recipe(
        model={"path": path}, frontend={"type": "none"}, benchmark=CUSTOM_BENCHMARK, services=[service], roles={}
    )
    plan = plan_recipe(recipe, {"model_paths": {"llama": "/models/llama"}})

    assert {mount.target: mount.source for mount in index_steps(plan)["service-s"].container.mounts}.get(
        "/model"
    ) == expected


def test_the_alphabetically_last_spelling_of_a_flag_takes_effect():
    args = {"page_size": 2, "page-size": 1, "tp-size": 8, "tensor-parallel-size": 4, "a-b": True, "a_b": False}
    flags = parse_argv(index_steps(plan_recipe(make_recipe(roles=make_agg_roles(args=args))))["agg-0"].argv)

    assert (flags["page-size"], flags["a-b"], list(flags)[-2:]) == (["2"], [], ["tensor-parallel-size", "tp-size"])


def test_a_profiled_worker_and_the_client_are_told_of_the_capture():
    phase = {"start_step": 5, "stop_step": 8, "capture_scope": "selected", "worker_index": 1}
    recipe = make_recipe(
        roles=make_agg_roles(workers=2), profiling={"type": "torch", "aggregated": phase}, benchmark=CUSTOM_BENCHMARK
    )
    plan = preview_recipe(recipe)
    worker, client_env = index_steps(plan)["agg-1"], get_client_env(plan)

    common = {"PROFILE_TYPE": "torch", "PROFILE_AGG_START_STEP": "5", "PROFILE_AGG_STOP_STEP": "8"}
    assert (
        worker.env.items()
        >= (common | {"PROFILING_MODE": "agg", "SGLANG_TORCH_PROFILER_DIR": "/logs/profiles/agg"}).items()
    )
    assert client_env.items() >= (common | {"SRTCTL_PROFILE_CONTROL_PREFIX": "/engine/control"}).items()
    assert f"http://{client_env['PROFILE_AGG_ENDPOINTS']}" == worker.url


def test_a_service_on_amd_gpus_gets_the_cuda_mask():
    service = {"name": "s", "command": ["x"], "placement": {"node": "agg", "per": "worker"}}
    recipe = make_recipe(roles=make_agg_roles(workers=2), services=[service])
    steps = index_steps(plan_recipe(recipe, {"visible_devices_env": "ROCR_VISIBLE_DEVICES"}))

    masks = [{k: v for k, v in steps[name].env.items() if "VISIBLE" in k} for name in ("agg-1", "service-s.1")]
    assert masks == [{"ROCR_VISIBLE_DEVICES": "4,5,6,7"}, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}]


@pytest.mark.parametrize(
    ("keys", "port"),
    [
        ({"command": ["bash", "/configs/master.sh"]}, 8700),
        ({"command": ["mooncake_master"], "args": ["--port=9000"]}, 9000),
    ],
)
def test_a_mooncake_masters_own_command_gets_no_flags(keys, port):
    steps = index_steps(preview_recipe(make_recipe(services=[{"name": "m", "type": "mooncake-master", **keys}])))

    assert list(steps["mooncake"].argv) == [*keys["command"], *keys.get("args", ())]
    assert steps["agg-0"].env["MOONCAKE_MASTER"] == f"10.0.0.1:{port}"


def test_workers_find_a_mooncake_master_that_is_not_on_the_infra_node():
    services = [
        {"name": "etcd", "type": "etcd", "placement": {"node": "dedicated"}},
        {"name": "m", "type": "mooncake-master", "placement": {"node": "head"}},
    ]
    steps = index_steps(preview_recipe(make_recipe(services=services)))

    assert steps["mooncake"].nodes == (1,) and steps["agg-0"].env["MOONCAKE_MASTER"].startswith("10.0.0.2:")


def test_a_declared_trace_collector_takes_its_port():
    service = {"name": "otel-collector", "type": "otel-collector", "options": {"port": 4319, "binary": "/bin/otelcol"}}
    steps = index_steps(preview_recipe(make_recipe(services=[service])))

    assert steps["agg-0"].env["OTEL_EXPORTER_OTLP_ENDPOINT"] == "http://10.0.0.1:4319"
    assert "/bin/otelcol" in steps["otel-collector"].argv


def test_a_router_plugin_is_found_through_the_mounts():
    def plan_crate(path):
        source = {"pypi": None, "rev": "a" * 40, "router_plugin_crate": path}
        recipe = make_recipe(dynamo={"source": source}, extra_mount=["/home/me:/src"])
        return plan_recipe(recipe, {"configs_dir": "/site/configs"}).images["model"].router_plugin

    assert [plan_crate("plugins/a"), plan_crate("/src/b/")] == ["/site/configs/plugins/a", "/home/me/b"]
    with pytest.raises(PlanError, match="the crate /opt/c is in no mounted directory"):
        plan_crate("/opt/c")
