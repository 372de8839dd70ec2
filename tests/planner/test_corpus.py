"""Public recipes plan like srt-slurm, by the rules of the records' expected-format.md."""

import gzip
import json
from collections import defaultdict

import pytest
import yaml

from orchestrator.config.cluster_loader import load_cluster
from orchestrator.config.recipes import Rejected, load_recipes
from orchestrator.model.plan import WORKER_ROLES
from orchestrator.planner.planning import build_plans
from orchestrator.planner.preview import build_preview
from orchestrator.planner.request import PlanRequest
from tests.support.planning import parse_argv
from tests.support.shared import get_shared_path

RANK_FLAGS = (
    "disaggregation-mode",
    "kv-transfer-config",
    "nnodes",
    "node-rank",
    "headless",
    "data-parallel-rank",
    "data-parallel-start-rank",
    "data-parallel-size-local",
    "data-parallel-hybrid-lb",
    "served-model-name",
)
# srt-slurm 3.2 passes `skip-server-warmup` too.
ADDED_FLAGS = {"master-port", "request-plane", "disaggregation-bootstrap-port", "skip-server-warmup"}
ADDRESS_FLAGS = ("dist-init-addr", "master-addr", "data-parallel-address")
GENERATED_FRONTEND_FLAGS = ("http-port", "port", "prefill", "decode", "worker-urls")


def parse_values(values):
    def parse_value(text):
        try:
            return json.loads(text)
        except ValueError:
            return text

    return None if values is None else [parse_value(value) for value in values]


def get_node_index(host):
    return int(host[1:]) - 1


def find_engine_program(argv):
    return next(
        argument
        for argument in argv
        if argument.startswith(("dynamo.", "sglang.")) or argument in ("vllm", "trtllm-serve")
    )


def remove_intended_differences(expected, actual, step, gpus_per_node):
    """Check the flags that differ from srt-slurm's on purpose, and remove them from `expected`.

    Returns the CUDA_VISIBLE_DEVICES that replaces `--device-ids`, if any.
    """
    # SGLang's replicas would all bind the one port.
    if "nccl-port" in expected and "nccl-port" not in actual:
        assert int((actual.get("dp-size") or actual["data-parallel-size"])[0]) > 1
        assert "enable-dp-attention" not in actual
        del expected["nccl-port"]
    # Dynamo before 1.6 exits at this flag, and ignores the variable.
    if "publish-metrics" in expected and "publish-metrics" not in actual:
        assert step.env["DYN_TRTLLM_PUBLISH_METRICS"] == "true"
        del expected["publish-metrics"]
    # vLLM before 0.24 exits at this flag, and a whole node needs no choice of GPUs.
    if "device-ids" in expected and "device-ids" not in actual:
        [device_ids] = expected.pop("device-ids")
        return device_ids if len(step.gpus) < gpus_per_node else None
    assert actual.get("device-ids") == expected.get("device-ids")
    return None


def check_process(record, reference, generated, leader, gpus_per_node):
    assert (generated.role, generated.worker) == (reference["role"], reference["worker"])
    assert list(generated.nodes) == [get_node_index(host) for host in reference["nodes"]]
    assert list(generated.gpus) == reference["gpus"]
    assert (generated.tasks, generated.mpi) == (reference["ntasks"] or 1, reference["mpi"])
    assert find_engine_program(generated.argv) == reference["engine"]
    assert ("numactl" in generated.argv) == ("numactl" in reference["argv"])
    # A profiler's flags come before the engine.
    expected, actual = (
        parse_argv(argv[argv.index(reference["engine"]) :]) for argv in (reference["argv"], generated.argv)
    )
    if "null_not_deleted" in record["defects"] and generated.role == "decode":
        del expected["load-balance-method"]
    mask = remove_intended_differences(expected, actual, generated, gpus_per_node)
    for name in (*reference["recipe_flags"], *RANK_FLAGS):
        assert parse_values(actual.get(name)) == parse_values(expected.get(name)), name
    # The mocker of Dynamo 0.8 has no such flag.
    assert expected.keys() - actual.keys() <= {"engine-type"}
    assert actual.keys() - expected.keys() <= ADDED_FLAGS
    for name in ADDRESS_FLAGS:
        assert (name in actual) == (name in expected), name
        assert name not in actual or actual[name][0].split(":")[0] == f"10.0.0.{leader + 1}"
    assert generated.env.items() >= reference["recipe_env"].items()
    assert generated.env.get("CUDA_VISIBLE_DEVICES") == reference["launcher_env"].get("CUDA_VISIBLE_DEVICES", mask)
    assert generated.srun_options.items() >= reference["srun_options"].items()


def check_frontend(record, plan):
    reference = record["frontend"]
    generated = [step for step in plan.steps if step.role == "frontend"]
    assert plan.serving.frontend == {"sglang": "sglang-router"}.get(reference["type"], reference["type"])
    assert [step.nodes[0] for step in generated] == [get_node_index(host) for host in reference["nodes"]]
    assert plan.serving.url == f"http://10.0.0.{get_node_index(reference['public_node']) + 1}:8000"
    assert any(step.role == "nginx" for step in plan.steps) == bool(reference["nginx"])
    assert ("consistent" in plan.files.get("nginx.conf", "")) == bool((reference["nginx"] or {}).get("affinity_header"))
    for step in generated:
        actual = parse_argv(step.argv)
        for name, values in parse_argv(reference["argv"]).items():
            assert name in GENERATED_FRONTEND_FLAGS or parse_values(actual[name]) == parse_values(values), name
        assert step.env.items() >= reference["recipe_env"].items()


def check_benchmark(record, plan):
    reference, generated = record["benchmark"], plan.benchmark
    assert generated.type == reference["type"]
    assert reference["node"] is None or generated.node == get_node_index(reference["node"])
    points = [point for point in generated.points if point.concurrency]
    assert [point.concurrency for point in points] == [point["concurrency"] for point in reference["points"]]
    for point, expected in zip(points, reference["points"], strict=True):
        if reference["type"] == "sa-bench":
            assert (point.load.requests, point.load.warmup_requests) == (
                expected["num_prompts"],
                expected["warmup_prompts"],
            )
            assert (point.result_file == expected["result_file"]) != ("result_gpu_count" in record["defects"])
    if reference["type"] == "custom":
        step = generated.points[0].step
        assert list(step.argv) == reference["argv"]
        assert step.env.items() >= reference["recipe_env"].items()
        for name, value in reference["launcher_env"].items():
            # The records are older than srt-slurm 3.2, which renamed the router and lists followers' metrics too.
            if name == "SRTCTL_FRONTEND_TYPE":
                assert step.env[name] == {"sglang": "sglang-router"}.get(value, value)
            elif name == "AIPERF_SERVER_METRICS_URLS":
                assert step.env[name].count(",") >= value.count(",")
            elif name.startswith("SRT") and not name.endswith("_ENDPOINTS"):
                assert step.env[name] == value, name
            elif name.startswith(("SRT", "AIPERF")):
                assert step.env[name].count(",") == value.count(","), name


def check_plan(record, plan):
    assert (plan.name, plan.nodes) == (record["name"], record["nodes"])
    for generated, reference in zip(plan.sbatch, record["sbatch"], strict=True):
        assert generated.keys() - reference.keys() <= {"mem"}
        for name, value in reference.items():
            assert generated[name].lstrip("0") == value.lstrip("0"), name
    workers = [step for step in plan.steps if step.role in WORKER_ROLES]
    leaders = {(step.role, step.worker): step.nodes[0] for step in workers if step.rank == 0}
    for reference, generated in zip(record["processes"], workers, strict=True):
        check_process(record, reference, generated, leaders[generated.role, generated.worker], plan.gpus_per_node)
    instances = defaultdict(int)
    for worker in plan.workers:
        instances["prefill" if worker.role == "prefill" else "decode"] += worker.instances
    assert (instances["prefill"], instances["decode"]) == (record["health"]["prefill"], record["health"]["decode"])
    check_frontend(record, plan)
    check_benchmark(record, plan)
    for name, content in record["files"].items():
        generated = yaml.load(plan.files[name], yaml.CSafeLoader)
        if name.startswith("trtllm"):
            assert generated == content
        else:
            assert generated.keys() == content.keys()
    roles = {step.role: step for step in plan.steps}
    assert ("mooncake" in roles) == bool(record["mooncake"])
    if plan.serving.frontend == "dynamo":
        assert roles["etcd"].nodes == roles["nats"].nodes == (get_node_index(record["infra"]["node"]),)


@pytest.mark.parametrize(
    ("records", "directory", "count"),
    [("expected.jsonl.gz", "schema1", 1178), ("families/expected.jsonl.gz", "families", 40)],
)
def test_every_record_is_matched(records, directory, count):
    root = get_shared_path("recipes", directory)
    cluster = load_cluster(str(get_shared_path("recipes", "cluster.yaml")), cwd=root, env={})
    request = PlanRequest(env={}, cwd=str(root))
    mismatches, matched = [], 0
    with gzip.open(get_shared_path("recipes", records)) as lines:
        for record in map(json.loads, lines):
            target = record["path"] + (f":{record['variant']}" if record["variant"] else "")
            (result,) = build_plans(load_recipes([target], cwd=root), cluster, request)
            try:
                assert isinstance(result, Rejected) == (record["status"] == "rejected"), getattr(result, "error", "")
                if not isinstance(result, Rejected):
                    check_plan(record, build_preview(result, {}))
                    matched += 1
            except (AssertionError, KeyError, ValueError) as error:
                mismatches.append(f"{target}: {error!r:.300}")
    assert not mismatches, f"{len(mismatches)} records differ:\n" + "\n".join(mismatches[:30])
    assert matched == count


def test_every_public_recipe_can_be_rehearsed_on_the_lab():
    root = get_shared_path("recipes", "schema1")
    lab = load_cluster("lab", cwd=root, env={})
    variants = [variant for variant in load_recipes(["."], cwd=root) if not isinstance(variant, Rejected)]
    real = build_plans(variants, lab, PlanRequest(env={}, cwd="/"))
    rehearsed = build_plans(variants, lab, PlanRequest(env={}, cwd="/", rehearse=True))

    def list_placements(plan, roles):
        return {(step.role, step.worker, node) for step in plan.steps if step.role in roles for node in step.nodes}

    for reference, generated in zip(real, rehearsed, strict=True):
        assert not isinstance(generated, Rejected), generated.error
        roles = {step.role for step in reference.steps} - {"mooncake", "service", "exporter"}
        assert (generated.nodes, list_placements(generated, roles)) == (
            reference.nodes,
            list_placements(reference, roles),
        ), reference.recipe
        assert not generated.images
        assert generated.sbatch[0].keys() == {
            "nodes",
            "ntasks",
            "ntasks-per-node",
            "gpus-per-node",
            "mem",
            "partition",
            "time",
        }
