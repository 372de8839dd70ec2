"""The frontends' commands, dependencies and routing state."""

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


def test_the_router_is_given_the_bootstrap_port_that_each_worker_uses():
    prefill = {"nodes": 1, "workers": 2, "args": {"disaggregation-bootstrap-port": 30001, "grpc-mode": True}}
    plan = preview_recipe(
        make_recipe(roles=DISAGGREGATED_ROLES | {"prefill": prefill}, frontend={"type": "sglang-router"})
    )

    router = " ".join(index_steps(plan)["frontend-0"].argv)
    actual_flags = [parse_argv(index_steps(plan)[name].argv) for name in ("prefill-0", "prefill-1")]
    for worker in actual_flags:
        assert f"--prefill grpc://10.0.0.1:{worker['port'][0]} {worker['disaggregation-bootstrap-port'][0]} " in router
    assert [(fixed.node, fixed.port) for fixed in plan.fixed_ports] == [(0, 30001)]
    assert set(index_steps(plan)["frontend-0"].after) == {"prefill-0", "prefill-1", "decode-0"}


def test_dynamos_frontend_and_workers_wait_only_for_discovery():
    plan = index_steps(plan_recipe(make_recipe(roles=DISAGGREGATED_ROLES, dynamo={"request_plane": "nats"})))

    assert {
        name: step.after
        for name, step in plan.items()
        if step.role in ("etcd", "nats", "prefill", "decode", "frontend")
    } == {
        "etcd": (),
        "nats": (),
        **dict.fromkeys(("prefill-0", "decode-0", "frontend-0"), ("etcd", "nats")),
    }
    assert all(plan[name].metrics_url for name in ("prefill-0", "decode-0", "frontend-0"))


@pytest.mark.parametrize(
    ("frontend", "env", "is_stateful"),
    [
        ({}, {}, False),
        ({"router_policy_config": "policy.yaml"}, {}, True),
        ({"args": {"router-mode": "kv"}}, {}, True),
        ({"args": {"router-session-affinity-ttl-secs": 60}}, {}, True),
        ({}, {"DYN_ROUTER_MODE": "kv"}, True),
        ({"env": {"DYN_TOKENIZER_CACHE": "1"}}, {}, True),
        ({"type": "smg", "args": {"policy": "round_robin", "tokenizer-cache-enable-l0": True}}, {}, True),
        ({"type": "sglang-router"}, {}, True),
        ({"type": "sglang-router", "args": {"policy": "round_robin"}}, {}, False),
    ],
)
def test_a_router_that_keeps_state_is_detected(frontend, env, is_stateful):
    recipe = make_recipe(frontend=frontend, roles=make_agg_roles(workers=2))

    assert plan_recipe(recipe, env={"DYN_TOKENIZER_CACHE": "0"} | env).serving.router_keeps_state == is_stateful


def test_the_tokenizer_cache_stays_on_and_is_router_state():
    recipe = make_recipe(roles=make_agg_roles(args={"disable-radix-cache": True}))

    cached, uncached = (plan_recipe(recipe, env=env) for env in ({}, {"DYN_TOKENIZER_CACHE": "0"}))

    assert "DYN_TOKENIZER_CACHE" not in index_steps(cached)["frontend-0"].env
    assert (cached.serving.router_keeps_state, uncached.serving.router_keeps_state) == (True, False)


POLICY = {"worker_selection": {"default": "least-loaded"}}


@pytest.mark.parametrize(
    ("frontend", "path", "document"),
    [
        ({"router_policy_config": POLICY}, "/logs/router_policy_config.yaml", POLICY),
        (POLICY, "/logs/router_policy_config.yaml", POLICY),
        ({"router_policy_config": "policies/a.yaml"}, "/configs/policies/a.yaml", None),
        ({"router_policy_config": "/etc/a.yaml"}, "/etc/a.yaml", None),
    ],
)
def test_dynamo_gets_the_router_policy_as_a_file(frontend, path, document):
    plan = plan_recipe(make_recipe(frontend=frontend))

    assert parse_argv(index_steps(plan)["frontend-0"].argv)["router-policy-config"] == [path]
    assert yaml.safe_load(plan.files.get("router_policy_config.yaml", "")) == document
    assert plan.warnings == ()


def test_two_router_policies_are_refused():
    with pytest.raises(PlanError, match="more than once"):
        plan_recipe(make_recipe(frontend={"router_policy_config": POLICY, "args": {"router_policy_config": "a"}}))


def test_replicas_on_a_dedicated_node_have_their_own_ports_and_alternate_numa_nodes():
    frontend = {"enable_multiple_frontends": True, "placement": {"node": "dedicated"}}

    plan = preview_recipe(make_recipe(frontend=frontend | {"num_additional_frontends": 2, "numa_bind": [0, 1]}))

    replicas = [step for step in plan.steps if step.role == "frontend"]
    assert {step.nodes for step in replicas} == {index_steps(plan)["nginx"].nodes} == {(0,)}
    assert [step.argv[2] for step in replicas] == ["--membind=0", "--membind=1", "--membind=0"]
    assert len(set(plan.serving.frontend_urls)) == 3


def test_client_load_balancing_has_no_nginx_and_gives_the_client_every_url():
    frontend = {"enable_multiple_frontends": True, "load_balancer": "client"}
    benchmark = {"type": "custom", "command": "true", "env": {"URLS": "${SRT_FRONTEND_URLS}"}}

    plan = preview_recipe(make_recipe(frontend=frontend, roles=make_agg_roles(nodes=3, workers=3), benchmark=benchmark))

    env = plan.benchmark.points[0].step.env
    assert "nginx" not in index_steps(plan)
    assert env["URLS"] == env["SRT_FRONTEND_URLS"] == "http://10.0.0.2:8000,http://10.0.0.3:8000"
