"""vLLM's KV connectors, and the files of Mooncake Store's clients."""

import json

import pytest

from orchestrator.engines.errors import PlanError
from tests.support.planning import index_steps, make_agg_roles, make_recipe, parse_argv, preview_recipe

STORE_ARGS = {"kv_connector_config": {"connector": "mooncake-store"}}


def make_disaggregated_roles(prefill=None, decode=None):
    return {
        "prefill": {"nodes": 1, "workers": 2, **(prefill or {})},
        "decode": {"nodes": 1, "workers": 1, **(decode or {})},
    }


def make_master(**options):
    return [{"name": "master", "type": "mooncake-master", "options": options}]


def get_transfer_config(step):
    return json.loads(parse_argv(step.argv).get("kv-transfer-config", ["null"])[0])


def read_store_config(plan, step_name, variable="MOONCAKE_CONFIG_PATH"):
    return json.loads(plan.files[index_steps(plan)[step_name].env[variable].rpartition("/")[2]])


@pytest.mark.parametrize(
    ("args", "expected"),
    [({}, None), ({"connector": "lmcache"}, "LMCacheConnectorV1"), ({"connector": "lmcache-mp"}, "LMCacheMPConnector")],
)
def test_an_aggregated_server_gets_only_its_roles_connector(args, expected):
    plan = preview_recipe(make_recipe(engine="vllm", frontend={"type": "vllm"}, roles=make_agg_roles(args=args)))

    assert (get_transfer_config(index_steps(plan)["agg-0"]) or {}).get("kv_connector") == expected


def test_a_moriio_template_gets_each_workers_own_listeners():
    store = {"kv_connector": "Other"}
    moriio = {"kv_connector": "MoRIIOConnector", "kv_connector_extra_config": {"read_mode": False}}
    template = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [moriio, store]}}
    role = {"args": {"kv-transfer-config": template}}
    engine, roles = {"type": "vllm", "connector": "moriio"}, make_disaggregated_roles(role, role)

    steps = index_steps(preview_recipe(make_recipe(engine=engine, frontend={"type": "vllm-router"}, roles=roles)))

    ports = []
    for name, kv_role in (("prefill-0", "kv_producer"), ("prefill-1", "kv_producer"), ("decode-0", "kv_consumer")):
        bound, other = get_transfer_config(steps[name])["kv_connector_extra_config"]["connectors"]
        extra = bound["kv_connector_extra_config"]
        assert (bound["kv_role"], other, extra["read_mode"]) == (kv_role, store, False)
        assert [extra["http_port"]] == parse_argv(steps[name].argv)["port"]
        assert "VLLM_PORT" not in steps[name].env
        ports += [(extra["host_ip"], extra[key]) for key in ("handshake_port", "notify_port")]
    assert len(set(ports)) == len(ports)


def test_the_router_gets_the_bootstrap_port_of_each_mooncake_prefill():
    engine, roles = {"type": "vllm", "connector": "mooncake"}, make_disaggregated_roles()

    steps = index_steps(preview_recipe(make_recipe(engine=engine, frontend={"type": "vllm-router"}, roles=roles)))

    ports = {steps[name].env["VLLM_MOONCAKE_BOOTSTRAP_PORT"] for name in ("prefill-0", "prefill-1")}
    assert len(ports) == 2
    assert ports <= set(steps["frontend-0"].argv)


@pytest.mark.parametrize(
    ("connector", "message"),
    [("moriio", "cannot pair MoRI-IO"), ("mooncake", "cannot pair Mooncake"), ("nixel", "neither a known name")],
)
def test_a_connector_that_cannot_work_is_rejected_with_its_line(connector, message):
    with pytest.raises(PlanError, match=rf"recipe\.yaml:\d+: .*{message}"):
        preview_recipe(make_recipe(engine={"type": "vllm", "connector": connector}, roles=make_disaggregated_roles()))


def test_a_vllm_client_gets_its_roles_keys_and_its_gpus_devices():
    roles = make_disaggregated_roles(decode={"mooncake_store_config": {"global_segment_size": "1GB"}})
    devices = [f"mlx5_{gpu // 2}" for gpu in range(8)]
    services = make_master(store_config={"global_segment_size": "8GB"}, device_names_by_gpu=devices)

    plan = preview_recipe(make_recipe(engine="vllm", roles=roles, services=services))

    prefill, decode = read_store_config(plan, "prefill-1"), read_store_config(plan, "decode-0")
    assert (prefill["global_segment_size"], prefill["device_name"]) == ("8GB", "mlx5_2,mlx5_3")
    assert decode["global_segment_size"] == "1GB"
    assert decode["master_server_address"] == index_steps(plan)["decode-0"].env["MOONCAKE_MASTER"]


def test_a_trtllm_decode_client_only_lends_memory():
    roles = make_disaggregated_roles({"args": STORE_ARGS}, {"args": STORE_ARGS})

    plan = preview_recipe(make_recipe(engine="trtllm", roles=roles, services=make_master()))

    assert [read_store_config(plan, name)["role"] for name in ("prefill-0", "decode-0")] == ["both", "capacity"]


def test_sglangs_hicache_client_gets_the_masters_metadata_server():
    roles = make_agg_roles(args={"hicache-storage-backend": "mooncake"})

    plan = preview_recipe(make_recipe(roles=roles, services=make_master(store_config={"protocol": "rdma"})))

    config = read_store_config(plan, "agg-0", "SGLANG_HICACHE_MOONCAKE_CONFIG_PATH")
    assert config["metadata_server"] == index_steps(plan)["agg-0"].env["MOONCAKE_TE_META_DATA_SERVER"]


@pytest.mark.parametrize(
    ("engine", "args", "config", "services", "message"),
    [
        ("sglang", {}, {"device_name": "a"}, make_master(), "SGLang does not read it"),
        ("vllm", {}, {"device_name": "a"}, [], "no Mooncake master"),
        ("vllm", {}, {"protocol": "tcp"}, make_master(), "the same for every client"),
        ("vllm", {}, {}, make_master(device_names_by_gpu=["a"]), "not a list of 8 device names"),
        ("trtllm", {}, {"device_name": "a"}, make_master(), "no Mooncake Store connector"),
        ("trtllm", STORE_ARGS, {"global_segment_size": "4GB"}, make_master(), "cannot read Mooncake's"),
    ],
)
def test_a_store_setting_that_cannot_take_effect_is_rejected(engine, args, config, services, message):
    roles = make_agg_roles(args=args, mooncake_store_config=config)

    with pytest.raises(PlanError, match=rf"recipe\.yaml:\d+: .*{message}"):
        preview_recipe(make_recipe(engine=engine, roles=roles, services=services))


def test_a_masters_complete_command_is_kept():
    command = ["/opt/mooncake_master", "--rpc_port=8700"]

    steps = index_steps(preview_recipe(make_recipe(services=[make_master()[0] | {"command": command}])))

    assert list(steps["mooncake"].argv) == command
    assert [probe.target for probe in steps["mooncake"].ready] == [steps["agg-0"].env["MOONCAKE_MASTER"]]
    assert steps["agg-0"].env["MOONCAKE_MASTER"].endswith(":8700")
