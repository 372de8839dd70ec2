"""Nodes, GPUs and ports: the rules of packing, and that nothing is allocated twice."""

import re
from collections import Counter

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from orchestrator.engines.errors import PlanError
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.plan import WORKER_ROLES
from tests.support.planning import (
    DISAGGREGATED_ROLES,
    index_steps,
    make_recipe,
    parse_argv,
    plan_recipe,
    preview_recipe,
)


def make_role(nodes, workers, gpus=None):
    return {"nodes": nodes, "workers": workers} | ({"gpus": gpus} if gpus else {})


def list_placements(**keys):
    plan = plan_recipe(make_recipe(**keys))
    return {step.name: (step.nodes[0], step.gpus) for step in plan.steps if step.role in WORKER_ROLES}


def test_small_workers_share_a_node_and_decode_starts_a_new_one():
    assert list_placements(roles={"prefill": make_role(1, 2, 2), "decode": make_role(1, 1, 4)}) == {
        "prefill-0": (0, (0, 1)),
        "prefill-1": (0, (2, 3)),
        "decode-0": (1, (0, 1, 2, 3)),
    }


def test_colocated_decode_takes_spare_gpus_on_any_prefill_node():
    actual = list_placements(roles={"prefill": make_role(2, 2, 6), "decode": make_role("colocate", 2, 2)})

    assert sorted(actual[name] for name in ("decode-0", "decode-1")) == [(0, (6, 7)), (1, (6, 7))]


def test_spread_workers_have_a_node_each():
    actual = list_placements(roles={"agg": make_role(2, 2, 2)}, resources={"spread_workers": True})

    assert actual == {"agg-0": (0, (0, 1)), "agg-1": (1, (0, 1))}


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"prefill": make_role(1, 1, 4), "decode": make_role("colocate", 1, 8)}, "decode worker 1 of 1 needs 8 GPUs"),
        ({"agg": make_role(1, 3, 4)}, "agg worker 3 of 3 needs 4 GPUs"),
        ({"agg": make_role(1, 9)}, "9 agg workers cannot share 8 GPUs"),
        ({"agg": make_role(1, 10**9, 1)}, "agg worker 9 of"),
        ({"agg": make_role(1, 1, 10**12)}, "no room left"),
        ({"agg": make_role(10**9, 1)}, "asks for 1000000000 nodes"),
    ],
)
def test_what_does_not_fit_is_rejected_with_its_line(roles, message):
    with pytest.raises(SlurmserveError, match=rf"recipe\.yaml:\d+: .*{message}"):
        plan_recipe(make_recipe(roles=roles))


def list_worker_gpus(document):
    plan = plan_recipe(document)
    gpus_by_worker = {worker.name: {} for worker in plan.workers}
    for step in plan.steps:
        if step.role in WORKER_ROLES:
            gpus_by_worker[f"{step.role}-{step.worker}"] |= step.gpus_by_node
    return plan.nodes, {name: list(gpus.items()) for name, gpus in gpus_by_worker.items()}


def test_a_worker_that_is_no_multiple_of_a_node_is_divided_evenly():
    document = make_recipe(roles={"agg": make_role(2, 1, 6)}, resources={"gpus_per_node": 4})
    plan = plan_recipe(document)

    assert list_worker_gpus(document) == (2, {"agg-0": [(0, (0, 1, 2)), (1, (0, 1, 2))]})
    assert index_steps(plan)["agg-0-r1"].env["CUDA_VISIBLE_DEVICES"] == "0,1,2"
    assert (plan.workers[0].gpus, plan.warnings) == (6, ())


@pytest.mark.parametrize("engine", ["sglang", "trtllm"])
def test_a_worker_that_cannot_be_divided_over_its_nodes_is_rejected(engine):
    with pytest.raises(PlanError, match=r"7 GPUs cannot be divided evenly over 2 nodes[\s\S]*Use 6 or 8 GPUs"):
        plan_recipe(make_recipe(engine=engine, roles={"agg": make_role(2, 1, 7)}, resources={"gpus_per_node": 4}))


def test_trtllm_workers_share_the_node_between_them_and_rank_their_full_node_first():
    document = make_recipe(engine="trtllm", roles={"prefill": make_role(3, 2, 12), "decode": make_role(1, 1)})
    full, steps = tuple(range(8)), index_steps(plan_recipe(document))

    assert list_worker_gpus(document) == (
        4,
        {
            "prefill-0": [(0, full), (1, (0, 1, 2, 3))],
            "prefill-1": [(2, full), (1, (4, 5, 6, 7))],
            "decode-0": [(3, full)],
        },
    )
    assert steps["prefill-1"].tasks == 12


def test_a_trtllm_worker_starts_on_an_unused_node_if_its_ranks_would_map_to_the_wrong_gpus():
    roles = {"prefill": make_role(3, 1, 2), "decode": make_role("colocate", 1, 8)}
    _, gpus = list_worker_gpus(make_recipe(engine="trtllm", roles=roles, resources={"gpus_per_node": 4}))

    assert gpus["decode-0"] == [(1, (0, 1, 2, 3)), (2, (0, 1, 2, 3))]


def test_vllm_colocation_gets_the_nodes_that_its_workers_use():
    keys = ("allow_prefill_decode_colocation", "allow_prefill_decode_colocation_across_nodes")
    roles = {"prefill": make_role(4, 2, 5), "decode": make_role(4, 1, 5)}
    node_count, gpus = list_worker_gpus(make_recipe(engine={"type": "vllm"} | dict.fromkeys(keys, True), roles=roles))

    assert (node_count, gpus["decode-0"]) == (3, [(2, (0, 1, 2, 3, 4))])


def test_spread_and_colocated_decode_workers_take_the_highest_gpus_of_each_prefill_node():
    roles = {"prefill": make_role(2, 2, 1), "decode": make_role("colocate", 3, 2)}
    actual = list_placements(roles=roles, resources={"spread_workers": True})

    assert [actual[f"decode-{index}"] for index in range(3)] == [(0, (6, 7)), (1, (6, 7)), (0, (4, 5))]


def test_gpu_indices_give_the_layout_of_each_node():
    roles = {
        "prefill": make_role(1, 1, 2) | {"gpu_indices": [4, 0]},
        "decode": make_role(2, 3) | {"gpu_indices": [[0, 2], [1, 3]]},
    }

    assert list_placements(roles=roles) == {
        "prefill-0": (0, (0, 4)),
        "decode-0": (1, (0, 2)),
        "decode-1": (1, (1, 3)),
        "decode-2": (2, (0, 2)),
    }
    assert index_steps(plan_recipe(make_recipe(roles=roles)))["prefill-0"].env["CUDA_VISIBLE_DEVICES"] == "0,4"


@pytest.mark.parametrize(
    ("role", "gpu_indices", "message"),
    [
        (make_role(1, 1, 2), [0, 8], "names GPU 8, and a node has 8 GPUs"),
        (make_role(1, 2, 2), [[0, 1], [1, 2]], "none twice"),
        (make_role(1, 1, 2), [], "at least one GPU"),
        (make_role(1, 1, 2), [0, 1, 2], "gives a worker 3 GPUs, and agg workers have 2"),
        (make_role(1, 2, 2), [0, 2], "places 1 of the 2 agg workers on each node"),
        (make_role(1, 1, 2), [0, [1]], "must be a list"),
    ],
)
def test_invalid_gpu_indices_are_rejected(role, gpu_indices, message):
    with pytest.raises(SlurmserveError, match=rf"recipe\.yaml:\d+: .*{message}"):
        plan_recipe(make_recipe(roles={"agg": role | {"gpu_indices": gpu_indices}}))


@pytest.mark.parametrize(
    ("client", "colocate", "expected"),
    [
        ("head", True, {"nodes": 3, "etcd": 0, "frontend-0": 0, "prefill-0": 1, "client": 0}),
        ("dedicated", True, {"nodes": 3, "etcd": 2, "frontend-0": 2, "prefill-0": 0, "client": 2}),
        ("dedicated", False, {"nodes": 5, "etcd": 0, "frontend-0": 1, "prefill-0": 2, "client": 4}),
        ("last_decode", False, {"nodes": 4, "etcd": 0, "frontend-0": 1, "prefill-0": 2, "client": 3}),
    ],
)
def test_dedicated_nodes(client, colocate, expected):
    dedicated = {"placement": {"node": "dedicated"}}
    plan = plan_recipe(
        make_recipe(
            roles=DISAGGREGATED_ROLES,
            services=[{"name": "etcd", "type": "etcd", **dedicated}],
            frontend=dedicated,
            benchmark={"placement": {"node": client}, "colocate_with_frontend": colocate},
        )
    )

    actual = {name: step.nodes[0] for name, step in index_steps(plan).items() if name in expected}
    assert actual | {"nodes": plan.nodes, "client": plan.benchmark.node} == expected


def test_a_heterogeneous_job_keeps_each_role_in_its_component():
    roles = {"prefill": make_role(2, 1, 4), "decode": make_role(3, 3)}
    plan = plan_recipe(make_recipe(roles=roles), {"use_het_jobs": True})

    assert [(part["nodes"], part["segment"]) for part in plan.sbatch] == [("2", "2"), ("3", "3")]
    assert index_steps(plan)["decode-0"].nodes == (2,)
    assert len(plan_recipe(make_recipe(), {"use_het_jobs": True}).sbatch) == 1


@st.composite
def generate_topologies(draw):
    per_node = draw(st.sampled_from([1, 2, 4, 8]))
    engine = {"type": draw(st.sampled_from(["sglang", "vllm", "trtllm", "mocker"]))}
    if engine["type"] == "vllm":
        engine["dp_launch_mode"] = draw(st.sampled_from(["per_node", "per_gpu"]))
        engine["allow_prefill_decode_colocation"] = draw(st.booleans())
        engine["allow_prefill_decode_colocation_across_nodes"] = draw(st.booleans())
    roles = {}
    for name in draw(st.sampled_from([("agg",), ("prefill", "decode")])):
        workers, gpus = draw(st.integers(1, 4)), draw(st.sampled_from([1, 2, 3, 4, 6, 8, 16]))
        nodes = -(-workers * gpus // per_node) + draw(st.integers(0, 2))
        roles[name] = make_role("colocate" if name == "decode" and draw(st.booleans()) else nodes, workers, gpus)
        if engine["type"] in ("sglang", "vllm"):
            dp_args = {"data-parallel-size": gpus} | (
                {"enable-dp-attention": True} if engine["type"] == "sglang" else {}
            )
            port_args = {"disaggregation-bootstrap-port": 30001} if engine["type"] == "sglang" else {}
            roles[name] |= {"kv_events": draw(st.booleans()), "args": draw(st.sampled_from([{}, dp_args, port_args]))}
    kinds = {"sglang": ["dynamo", "sglang-router"]}.get(engine["type"], ["dynamo"])
    return make_recipe(
        engine=engine,
        roles=roles,
        resources={"gpus_per_node": per_node, "spread_workers": draw(st.booleans())},
        frontend={"type": draw(st.sampled_from(kinds)), "enable_multiple_frontends": draw(st.booleans())},
        services=[{"name": "nats", "type": "nats"}],
    )


def list_bound_ports(step, plan):
    """Every port that the step's program listens on, those that it derives included."""
    step_flags, env = parse_argv(step.argv), step.env
    size = next((worker.gpus for worker in plan.workers if step.name in worker.steps), 0)

    def parse_port(text):
        return int(re.findall(r"\d+", text)[-1] if ":" in text else text)

    process_flags = (
        "port",
        "http-port",
        "nccl-port",
        "prometheus-port",
        "bootstrap-ports",
        "listen-client-urls",
        "listen-peer-urls",
    )
    leader_flags = (
        "master-port",
        "data-parallel-rpc-port",
        *["disaggregation-bootstrap-port"] * (step.role == "prefill"),
    )
    ports = [
        parse_port(step_flags[name][0])
        for name in (*process_flags, *leader_flags * (step.rank == 0))
        if name in step_flags
    ]
    ports += [int(env[name]) for name in ("DYN_SYSTEM_PORT",) if name in env]
    if "VLLM_PORT" in env:
        ports += range(int(env["VLLM_PORT"]), int(env["VLLM_PORT"]) + 50)
    if "dist-init-addr" in step_flags and step.rank == 0:
        ports += [parse_port(step_flags["dist-init-addr"][0]) + offset for offset in range(14)]
    elif "enable-dp-attention" in step_flags and "nnodes" not in step_flags:
        ports += [int(step_flags["port"][0]) + offset for offset in (13, *range(233, 240))]
    ranks = [int(step_flags["data-parallel-rank"][0])] if "data-parallel-rank" in step_flags else range(size)
    bases = [int(env["VLLM_NIXL_SIDE_CHANNEL_PORT"])] if "VLLM_NIXL_SIDE_CHANNEL_PORT" in env else []
    bases += map(int, re.findall(r"tcp://\*:(\d+)", " ".join(step.argv)))
    ports += [base + rank for base in bases for rank in ranks]
    if step.role in ("nats", "nginx"):
        ports.append(parse_port(step.ready[0].target))
    return ports


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(generate_topologies(), st.booleans())
def test_no_gpu_and_no_port_is_allocated_twice(document, shared_ports):
    try:
        plan = preview_recipe(document, {"shared_ports": shared_ports})
    except PlanError:
        event("refused")
        return

    gpus = Counter((node, gpu) for step in plan.steps for node, gpus in step.gpus_by_node.items() for gpu in gpus)
    assert set(gpus.values()) == {1}
    assert all(node < plan.nodes and gpu < plan.gpus_per_node for node, gpu in gpus)
    for name, role_config in document["roles"].items():
        sizes = [worker.gpus for worker in plan.workers if worker.role == name]
        assert sizes == [role_config["gpus"]] * role_config["workers"]
    ports = Counter(
        (0 if shared_ports else step.nodes[0], port) for step in plan.steps for port in list_bound_ports(step, plan)
    )
    assert set(ports.values()) == {1}
    assert not (shared_ports and plan.fixed_ports)
    names = [step.name for step in plan.steps]
    assert all(name in names[:index] for index, step in enumerate(plan.steps) for name in step.after)
    assert len({step.log for step in plan.steps}) == len(names)
