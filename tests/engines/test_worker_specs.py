"""Each engine's commands and variables, where the public recipes do not show the rule."""

import pytest
import yaml

from orchestrator.engines.errors import PlanError
from tests.support.planning import (
    DISAGGREGATED_ROLES,
    index_steps,
    make_agg_roles,
    make_recipe,
    parse_argv,
    plan_recipe,
    preview_recipe,
)

NO_CONTAINER = {"containers": {"host": "none"}}


@pytest.mark.parametrize(
    ("version", "role", "has_name", "has_nats"),
    [
        ("0.8.1", ["--is-prefill-worker"], False, True),
        ("1.2.1", ["--disaggregation-mode", "prefill"], False, True),
        ("1.3.0.dev20260601", ["--disaggregation-mode", "prefill"], False, True),
        ("1.3.1", ["--disaggregation-mode", "prefill"], False, False),
        ("1.4.2", ["--disaggregation-mode", "prefill"], True, False),
        (None, ["--disaggregation-mode", "prefill"], False, False),
    ],
)
def test_without_a_container_the_clusters_dynamo_version_applies(version, role, has_name, has_nats):
    document = make_recipe(engine="mocker", roles=DISAGGREGATED_ROLES, model={"container": "host"})
    plan = preview_recipe(document, NO_CONTAINER | {"dynamo_version": version})

    argv = index_steps(plan)["prefill-0"].argv
    assert " ".join(role) in " ".join(argv)
    assert ("--model-name" in argv, "nats" in index_steps(plan)) == (has_name, has_nats)
    assert plan.serving.model_name == ("llama" if has_name else "/models/llama")
    assert not plan.images and not plan.model.weights


def test_vllm_with_one_process_for_each_gpu():
    document = make_recipe(
        engine={"type": "vllm", "dp_launch_mode": "per_gpu"},
        model={"container": "vllm/vllm-openai:v0.25.1"},
        resources={"gpus_per_node": 2},
        roles=make_agg_roles(nodes=2, args={"data_parallel_size": "4"}),
    )
    plan = preview_recipe(document)

    ranks = [(step.nodes, parse_argv(step.argv)) for step in plan.steps if step.role == "agg"]
    assert [
        (nodes, actual_flags["data-parallel-rank"], actual_flags["device-ids"]) for nodes, actual_flags in ranks
    ] == [((0,), ["0"], ["0"]), ((0,), ["1"], ["1"]), ((1,), ["2"], ["0"]), ((1,), ["3"], ["1"])]
    assert plan.workers[0].instances == 4


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"data-parallel-size": 4}, "need 4, and a worker has 24"),
        ({"data-parallel-size": 2, "tensor-parallel-size": 12}, "do not tile nodes of 8"),
        ({"data-parallel-size": 24, "headless": True}, "headless follows from the topology"),
        ({"data-parallel-size": "many"}, "data-parallel-size is 'many'"),
    ],
)
def test_a_vllm_layout_that_cannot_work_is_rejected(args, message):
    with pytest.raises(PlanError, match=message):
        plan_recipe(make_recipe(engine="vllm", roles=make_agg_roles(nodes=3, args=args)))


def test_a_vllm_worker_across_nodes_does_not_inherit_a_port_to_scan_from():
    worker = index_steps(
        plan_recipe(make_recipe(engine="vllm", roles=make_agg_roles(nodes=2)), env={"VLLM_PORT": "1234"})
    )["agg-0"]

    assert worker.preamble == ("unset VLLM_PORT",)
    assert "VLLM_PORT" not in worker.env


def test_trtllm_starts_a_nodes_workers_in_batches_with_the_recipes_srun_options():
    document = make_recipe(
        engine={"type": "trtllm", "sequential_node_start": 2},
        roles=make_agg_roles(workers=4),
        srun_options={"mem": "9G"},
    )
    plan = preview_recipe(document)

    workers = [step for step in plan.steps if step.role == "agg"]
    assert [step.after[1:] for step in workers] == [(), (), ("agg-0", "agg-1"), ("agg-0", "agg-1")]
    assert all(step.ready and step.srun_options["mem"] == "9G" for step in workers)
    assert len({step.env["TRTLLM_EPLB_SHM_NAME"] for step in workers}) == 4
    assert yaml.safe_load(plan.files["trtllm_config_agg.yaml"]) == {"enable_iter_perf_stats": False}


@pytest.mark.parametrize(("version", "publishes"), [("1.4.2", False), ("1.6.0.dev20261010", True), ("1.6.1", True)])
def test_trtllm_publishes_metrics_where_dynamo_has_the_flag(version, publishes):
    plan = plan_recipe(make_recipe(engine="trtllm", dynamo={"source": {"pypi": version}}))

    assert ("--publish-metrics" in index_steps(plan)["agg-0"].argv) == publishes


@pytest.mark.parametrize(
    ("engine", "frontend", "args", "reset_paths"),
    [
        ("sglang", "dynamo", {}, ["/engine/call_tokenizer_manager"]),
        ("sglang", "dynamo", {"disable-radix-cache": True}, []),
        ("sglang", "sglang-router", {}, ["/flush_cache"]),
        ("sglang", "sglang-router", {"enable-hierarchical-cache": True}, None),
        ("vllm", "dynamo", {}, ["/engine/flush_cache"]),
        ("vllm", "dynamo", {"no-enable-prefix-caching": True}, []),
        ("vllm", "dynamo", {"no-enable-prefix-caching": True, "connector": "lmcache"}, None),
        ("vllm", "dynamo", {"kv-offloading-size": 8}, None),
        ("vllm", "vllm", {}, None),
        ("trtllm", "dynamo", {}, None),
        ("trtllm", "dynamo", {"kv_cache_config": {"enable_block_reuse": False}}, []),
        ("mocker", "dynamo", {}, None),
        ("mocker", "dynamo", {"no-enable-prefix-caching": True}, []),
    ],
)
def test_a_worker_is_reusable_only_when_every_cache_tier_can_be_emptied(engine, frontend, args, reset_paths):
    plan = plan_recipe(make_recipe(engine=engine, frontend={"type": frontend}, roles=make_agg_roles(args=args)))

    url = index_steps(plan)["agg-0"].url
    assert plan.workers[0].flush_urls == (None if reset_paths is None else tuple(url + path for path in reset_paths))


@pytest.mark.parametrize(
    ("keys", "uses_flag"),
    [
        ({}, False),
        ({"model": {"container": "vllm/vllm-openai:v0.23.0"}}, False),
        ({"model": {"container": "vllm/vllm-openai:v0.24.0-cu130"}}, True),
        ({"model": {"container": "/sqsh/vllm+vllm-openai+v1.0.0.sqsh"}}, True),
        ({"model": {"container": "nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.3.1"}}, False),
        ({"model": {"container": "nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.4.2"}}, True),
        ({"identity": {"frameworks": {"vllm": "0.26.1rc1.dev255"}}}, True),
        ({"engine": {"type": "vllm", "set_visible_devices": False}}, True),
        (
            {"engine": {"type": "vllm", "set_visible_devices": True}, "identity": {"frameworks": {"vllm": "0.30"}}},
            False,
        ),
    ],
)
def test_vllm_gets_device_ids_only_for_part_of_a_node_and_where_it_has_the_flag(keys, uses_flag):
    def get_selection(name, workers):
        step = index_steps(
            plan_recipe(make_recipe(**{"engine": "vllm"} | keys, roles=make_agg_roles(workers=workers)))
        )[name]
        return parse_argv(step.argv).get("device-ids"), step.env.get("CUDA_VISIBLE_DEVICES")

    assert get_selection("agg-1", workers=2) == ((["4,5,6,7"], None) if uses_flag else (None, "4,5,6,7"))
    assert get_selection("agg-0", workers=1) == (None, None)


@pytest.mark.parametrize(
    ("args", "has_nccl_port"),
    [
        ({"dp-size": 2}, False),
        ({"data_parallel_size": 2}, False),
        ({"dp-size": 1}, True),
        ({"dp-size": 2, "enable-dp-attention": True}, True),
        ({"attn-dp-size": 2}, True),
    ],
)
def test_sglang_replicas_choose_their_own_nccl_ports(args, has_nccl_port):
    assert (
        "--nccl-port" in index_steps(plan_recipe(make_recipe(roles=make_agg_roles(args=args))))["agg-0"].argv
    ) == has_nccl_port


@pytest.mark.parametrize(
    "args",
    [
        {"dp-size": 4, "enable-dp-attention": True},
        {"attn-dp-size": 4},
        {"attention_data_parallel_size": 4},
        {"enable-prefill-cp": True},
    ],
)
def test_the_ports_that_dp_attention_derives_are_free_of_other_workers(args):
    plan = preview_recipe(make_recipe(roles=make_agg_roles(workers=2, args=args)))

    first, second = (int(parse_argv(index_steps(plan)[name].argv)["port"][0]) for name in ("agg-0", "agg-1"))
    derived_port_count = 233 + 7 + 4
    assert first + derived_port_count <= second
    assert second + derived_port_count <= 20000 + plan.port_counts[0]


def test_trtllm_ranks_rendezvous_on_the_workers_first_node():
    roles = {"prefill": {"nodes": 1, "workers": 2}, "decode": {"nodes": 2, "workers": 1}}
    plan = preview_recipe(make_recipe(engine="trtllm", roles=roles, srun_options={"distribution": "cyclic"}))

    workers = [step for step in plan.steps if step.worker is not None]
    assert [step.env["MASTER_ADDR"] for step in workers] == ["10.0.0.1", "10.0.0.1", "10.0.0.2"]
    assert len({step.env["MASTER_PORT"] for step in workers}) == 3
    assert [step.env.get("DYN_TRTLLM_KV_EVENT_HOSTS") for step in workers] == [None, None, "10.0.0.2,10.0.0.3"]
    assert [step.srun_options.get("distribution") for step in workers] == ["cyclic", "cyclic", None]
    assert any("`distribution` is not used" in warning for warning in plan.warnings)
    overridden = index_steps(preview_recipe(make_recipe(engine="trtllm", environment={"MASTER_PORT": "29500"})))
    assert overridden["agg-0"].env["MASTER_PORT"] == "29500"


@pytest.mark.parametrize(("frontend", "path"), [("trtllm_serve", "/prometheus/metrics"), ("dynamo", "/metrics")])
def test_trtllm_serve_is_scraped_at_its_prometheus_route(frontend, path):
    benchmark = {"type": "custom", "command": "true"}
    plan = plan_recipe(make_recipe(engine="trtllm", frontend={"type": frontend}, benchmark=benchmark))

    worker = index_steps(plan)["agg-0"]
    assert worker.metrics_url == worker.url + path
    assert plan.benchmark.points[0].step.env["AIPERF_SERVER_METRICS_URLS"] == worker.metrics_url


@pytest.mark.parametrize(
    ("gpu_type", "binds"),
    [("GB200", True), ("nvidia_gb300", True), ("vrnvl72", True), ("b200", False), ("gh200", False)],
)
def test_trtllm_keeps_host_memory_off_the_gpus_beside_an_nvidia_cpu(gpu_type, binds):
    plan = plan_recipe(make_recipe(engine="trtllm", roles=DISAGGREGATED_ROLES, resources={"gpu_type": gpu_type}))

    assert ("numactl" in index_steps(plan)["decode-0"].argv) == binds
