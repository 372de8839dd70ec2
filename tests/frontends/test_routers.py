"""The commands, files and refusals of the routers."""

import json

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

TILERT_ROLES = {
    "prefill": {"nodes": 1, "workers": 2, "engine": "vllm"},
    "decode": {"nodes": 1, "workers": 1, "engine": "tilert"},
}
CUSTOM_BENCHMARK = {"type": "custom", "command": "true"}


def make_router_recipe(frontend_type, engine, *, frontend=None, prefill=None, decode=None, **keys):
    roles = {
        name: DISAGGREGATED_ROLES[name] | (role or {}) for name, role in (("prefill", prefill), ("decode", decode))
    }
    keys = {"roles": roles, "benchmark": CUSTOM_BENCHMARK} | keys | ({"engine": engine} if engine else {})
    return make_recipe(frontend={"type": frontend_type} | (frontend or {}), **keys)


def preview_router(*arguments, **keys):
    """Return the plan, its steps by name, and the router's flags."""
    plan = preview_recipe(make_router_recipe(*arguments, **keys))
    steps = index_steps(plan)
    return plan, steps, parse_argv(steps["frontend-0"].argv)


def make_transfer_args(connector, **extra_config):
    return {"kv-transfer-config": json.dumps({"kv_connector": connector, "kv_connector_extra_config": extra_config})}


def test_a_list_repeats_its_flag_and_the_recipe_overrides_a_default():
    args = {"routing_key_headers": ["a", "b"], "worker-startup-timeout-secs": 5, "disable-retries": False}

    _, steps, flags = preview_router("vllm-router", "vllm", frontend={"args": args})

    assert "--routing-key-headers a --routing-key-headers b" in " ".join(steps["frontend-0"].argv)
    assert steps["frontend-0"].argv.count("--worker-startup-timeout-secs") == 1
    assert flags["worker-startup-timeout-secs"] == ["5"]
    assert "disable-retries" not in flags


@pytest.mark.parametrize(
    ("role", "expansion", "instance_count"),
    [
        ({"args": {"data-parallel-size": 4, "tensor-parallel-size": 2}}, ["4"], 4),
        ({"nodes": 2, "args": {"data-parallel-size": 16}}, None, 2),
        ({"nodes": 4, "args": {"data-parallel-size": 2, "tensor-parallel-size": 16}}, None, 1),
    ],
)
def test_vllm_router_expands_only_ranks_that_start_at_zero(role, expansion, instance_count):
    plan, _, flags = preview_router("vllm-router", "vllm", roles=make_agg_roles(**role))

    assert flags.get("intra-node-data-parallel-size") == expansion
    assert plan.serving.router_instances == {"decode": instance_count}


def test_moriio_workers_get_the_discovery_address_of_a_single_router_that_starts_first():
    frontend = {"enable_multiple_frontends": True, "placement": {"node": "first_decode"}}

    plan, steps, flags = preview_router("vllm-router", {"type": "vllm", "connector": "moriio"}, frontend=frontend)

    config = json.loads(parse_argv(steps["prefill-0"].argv)["kv-transfer-config"][0])["kv_connector_extra_config"]
    assert flags["vllm-discovery-address"] == [f"0.0.0.0:{config['proxy_ping_port']}"]
    assert plan.serving.frontend_urls == (f"http://{config['proxy_ip']}:8000",) == ("http://10.0.0.2:8000",)
    assert steps["frontend-0"].after == ()


def test_smg_listens_for_tokenspeed_and_expects_each_data_parallel_rank():
    role = {"args": {"data-parallel-size": 8, "served-model-name": "chat"}}

    plan, steps, flags = preview_router(
        "smg", "tokenspeed", frontend={"args": {"decode-dp-aware": "false"}}, prefill=role, decode=role
    )

    worker_flags = parse_argv(steps["decode-0"].argv)
    assert flags["decode"] == [f"tcp://10.0.0.1:{worker_flags['data-parallel-rpc-port'][0]}"]
    assert (flags["model"], flags["model-alias"]) == (["/model"], ["chat=/model"])
    assert plan.serving.router_instances == {"prefill": 8, "decode": 1}
    assert steps["frontend-0"].after == ()


def test_atomesh_gets_the_moriio_peers_with_numeric_ports():
    role = {"args": make_transfer_args("MoRIIOConnector", read_mode=False)}

    _, steps, flags = preview_router("atomesh", {"type": "vllm", "connector": "moriio"}, prefill=role, decode=role)

    config = json.loads(parse_argv(steps["decode-0"].argv)["kv-transfer-config"][0])["kv_connector_extra_config"]
    peer = json.loads(flags["vllm-moriio-peers"][0])[1]
    assert flags["vllm-kv-connector"] == ["moriio-write"]
    assert (peer["url"], peer["notify_port"]) == (flags["decode"][0], int(config["notify_port"]))


def test_a_fallback_of_tilerts_rust_proxy_is_fatal():
    plan, steps, flags = preview_router(
        "tilert-router", None, roles=TILERT_ROLES, frontend={"args": {"rust_front": True}}
    )

    assert steps["frontend-0"].argv[2] == "tilert.pd_vllm.rs_front_sup"
    assert "rust-front" not in flags
    assert len(flags["vllm-url"][0].split(",")) == 2
    assert plan.serving.fatal_log_patterns == (r"\brs_front_sup FALLBACK: ",)


def test_llm_d_routes_to_a_sidecar_for_each_decode_rank_and_receives_its_events():
    plugins = [{"type": "precise-prefix-cache-producer"}, {"type": "token-producer"}]
    frontend = {"epp_config": {"plugins": plugins, "schedulingProfiles": [{"name": "decode"}]}}
    decode = {"gpus": 2, "kv_events": True, "args": {"data-parallel-size": 2, "data-parallel-external-lb": True}}
    services = [{"name": "proxy", "type": "llm-d-sidecar", "args": ["--zap-log-level=1"]}]

    plan, steps, _ = preview_router("llm-d", "vllm", frontend=frontend, decode=decode, services=services)

    sidecar, worker = (parse_argv(steps[name].argv) for name in ("service-proxy.1", "decode-0-r1"))
    events = json.loads(worker["kv-events-config"][0])
    producer = yaml.safe_load(plan.files["llm-d-epp-config.yaml"])["plugins"][0]["parameters"]
    assert (sidecar["model-server-port"], sidecar["zap-log-level"]) == (worker["port"], ["1"])
    assert yaml.safe_load(plan.files["llm-d-endpoints.yaml"])["endpoints"][2]["port"] == sidecar["port"][0]
    assert events["topic"] == f"kv@10.0.0.2:{sidecar['port'][0]}@llama"
    assert events["endpoint"] == producer["kvEventsConfig"]["zmqEndpoint"].replace("*", "10.0.0.1")
    assert plan.serving.router_instances == {"prefill": 1, "decode": 2}


def test_llm_d_gives_sglang_prefill_nodes_one_bootstrap_port():
    _, steps, _ = preview_router("llm-d", "sglang", prefill={"nodes": 2, "workers": 2})

    ports = {parse_argv(steps[f"prefill-{index}"].argv)["disaggregation-bootstrap-port"][0] for index in (0, 1)}
    assert ports == {steps["service-llm-d-sidecar.0"].env["SGLANG_BOOTSTRAP_PORT"]}


def test_a_command_is_told_the_nodes_of_llm_ds_implied_sidecar():
    plan, _, _ = preview_router("llm-d", "vllm", benchmark={"type": "custom", "command": "true"})

    assert plan.benchmark.points[0].step.env["SRT_SERVICE_LLM_D_SIDECAR_IPS"] == "10.0.0.2"


def test_infera_and_its_workers_share_an_etcd_without_a_login():
    _, steps, flags = preview_router("infera", "sglang", prefill={"kv_events": True})

    assert parse_argv(steps["decode-0"].argv)["etcd-endpoint"] == flags["etcd-endpoint"]
    assert [(probe.kind, probe.target) for probe in steps["etcd"].ready] == [
        ("http", f"{flags['etcd-endpoint'][0]}/health")
    ]


def test_direct_dynamo_has_the_engines_urls_and_no_etcd():
    plan, steps, _ = preview_router("dynamo-direct", "sglang")

    assert "etcd" not in steps
    assert [argument[:16] for argument in steps["frontend-0"].argv if "://" in argument] == [
        "grpc://10.0.0.1:",
        "grpc://10.0.0.2:",
    ]
    assert plan.images["model"].dynamo.value == "1.4.2"


MOONCAKE_ENGINE = {"type": "vllm", "connector": "mooncake"}
MORIIO_ENGINE = {"type": "vllm", "connector": "moriio"}
DP8 = {"args": {"data-parallel-size": 8}}


@pytest.mark.parametrize(
    ("frontend_type", "engine", "keys", "message"),
    [
        ("vllm-router", "sglang", {}, "cannot serve sglang"),
        ("vllm-router", {"type": "vllm", "connector": "lmcache"}, {"decode": DP8}, "1 data-parallel ranks in prefill"),
        ("vllm-router", "vllm", {"frontend": {"args": {"intra_node_data_parallel_size": 2}}}, "workers need 1"),
        ("vllm-router", MOONCAKE_ENGINE, {"prefill": DP8}, "which data-parallel rank"),
        ("vllm-router", MOONCAKE_ENGINE, {"prefill": {"restart": "always"}}, "cannot restart"),
        ("vllm-router", MORIIO_ENGINE, {"decode": {"args": {"connector": "nixl"}}}, "decode has no MoRIIO"),
        ("smg", "vllm", {}, "only over gRPC"),
        ("smg", "trtllm", {}, "cannot disaggregate"),
        ("sgl-router", "sglang", {"decode": {"args": {"grpc-mode": True}}}, "over HTTP"),
        ("atomesh", "vllm", {}, "need MooncakeConnector or"),
        ("atomesh", "atom", {"frontend": {"args": {"backend": "vllm"}}}, "--backend follows"),
        ("atomesh", MORIIO_ENGINE, {"decode": DP8}, "read mode needs"),
        ("tilert-router", "vllm", {}, "TileRT decode"),
        ("tilert-router", None, {"roles": TILERT_ROLES, "benchmark": {}}, "streams only chat"),
        ("llm-d", "vllm", {"frontend": {"epp_config": {"plugins": ["x"]}}}, "not an EndpointPickerConfig"),
        ("llm-d", "vllm", {"frontend": {"epp_config": {"dataLayer": {"discovery": {}}}}}, "discovery follows"),
        ("llm-d", "vllm", {"prefill": {"kv_events": True}}, "nothing reads"),
        ("llm-d", "sglang", {"prefill": {"workers": 2}}, "one bootstrap port"),
        ("llm-d", "vllm", {"services": [{"name": "s", "type": "llm-d-sidecar", "args": ["--port=1"]}]}, "--port of"),
        ("dynamo", "vllm", {"services": [{"name": "s", "type": "llm-d-sidecar"}]}, "is for the decode workers"),
        ("infera", "sglang", {}, "needs KV events"),
    ],
)
def test_a_deployment_that_the_router_cannot_serve_is_refused(frontend_type, engine, keys, message):
    with pytest.raises(PlanError, match=message) as error:
        plan_recipe(make_router_recipe(frontend_type, engine, **keys))

    assert error.value.where.startswith("recipe.yaml:")


@pytest.mark.parametrize(
    ("frontend_type", "engine", "keys"),
    [
        ("smg", "tokenspeed", {}),
        ("atomesh", "atom", {}),
        ("tilert-router", None, {"roles": TILERT_ROLES}),
        ("llm-d", "vllm", {"services": [{"name": "proxy", "type": "llm-d-sidecar"}]}),
        ("dynamo-direct", "sglang", {}),
        ("dynamo", "sglang", {"dynamo": {"sidecar": True, "source": {"pypi": "1.6.1"}}}),
    ],
)
def test_a_rehearsal_has_mockers_on_the_same_nodes(frontend_type, engine, keys):
    recipe = make_router_recipe(frontend_type, engine, **keys)

    real, rehearsal = plan_recipe(recipe), plan_recipe(recipe, rehearse=True)

    assert (rehearsal.nodes, len(rehearsal.workers)) == (real.nodes, len(real.workers))
    assert {step.argv[2] for step in rehearsal.steps if step.worker is not None} == {"dynamo.mocker"}
