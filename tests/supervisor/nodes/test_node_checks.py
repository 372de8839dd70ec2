import pytest

from orchestrator.supervisor.agent.node_facts import read_rdma_ports
from orchestrator.supervisor.nodes.node_checks import NodeRequirements, build_check_cause, find_problems

HOSTS = ("a", "b", "c")
REQUIREMENTS = [NodeRequirements(gpus={0, 1}, paths=["/model"], open_files=5000, rdma=True)] * 3


def build_facts(**changes):
    devices = [{"index": index, "used_mib": 4, "processes": [], "has_coherent_memory": False} for index in range(4)]
    return {
        "gpus": devices,
        "gpu_error": None,
        "allocated_gpus": [],
        "rdma": {"mlx5_0:1": True, "mlx5_1:1": True, "mlx5_2:1": False},
        "missing_paths": [],
        "free_bytes": {"/local": 1 << 40, "/shared": 1 << 40},
        "open_files": 1 << 20,
        "memlock_bytes": -1,
        "job_cpu_count": 16,
        "node_cpu_count": 128,
    } | changes


def build_busy_facts(index):
    facts = build_facts()
    facts["gpus"][index]["used_mib"] = 50_000
    return facts


def test_healthy_nodes_pass_with_unused_ports_and_another_jobs_busy_gpu():
    assert find_problems([build_facts(), build_busy_facts(3), build_facts(gpus=None)], REQUIREMENTS, "/shared") == []


@pytest.mark.parametrize(
    ("faulty_facts", "rule"),
    [
        (build_busy_facts(1), "node-gpus-idle"),
        (build_busy_facts(3) | {"allocated_gpus": ["2", "3"]}, "node-gpus-idle"),
        (build_facts(gpus=None, gpu_error="Unable to determine the device handle"), "node-gpus"),
        (build_facts(gpus=build_facts()["gpus"][:1]), "node-gpus"),
        (build_facts(rdma={"mlx5_0:1": True, "mlx5_1:1": False}), "node-rdma"),
        (build_facts(rdma={"mlx5_0:1": True, "mlx5_3:1": True}), "node-rdma"),
        (build_facts(missing_paths=["/model"]), "node-paths"),
        (build_facts(free_bytes={"/local": 1000}), "node-disk"),
    ],
)
def test_the_faulty_node_is_named(faulty_facts, rule):
    cause = build_check_cause(
        find_problems([build_facts(), faulty_facts, build_facts()], REQUIREMENTS, "/shared"), HOSTS
    )

    assert (cause.rule, cause.node, cause.suspect_nodes, cause.retry) == (rule, "b", ("b",), "other-nodes")


@pytest.mark.parametrize(
    "facts",
    [
        build_facts(missing_paths=["/model"]),
        build_facts(free_bytes={"/shared": 0}),
        build_facts(open_files=1024),
        build_facts(memlock_bytes=8 << 20),
        build_facts(job_cpu_count=1),
    ],
)
def test_a_problem_common_to_all_nodes_marks_none_as_suspect(facts):
    cause = build_check_cause(find_problems([facts] * 3, REQUIREMENTS, "/shared"), HOSTS)

    assert (cause.suspect_nodes, cause.retry) == ((), "no")


def test_irrelevant_limits_pass():
    small_node = build_facts(job_cpu_count=1, node_cpu_count=1)
    no_rdma = build_facts(memlock_bytes=8 << 20, rdma={})

    assert find_problems([small_node] * 3, REQUIREMENTS, "/shared") == []
    assert find_problems([no_rdma] * 3, REQUIREMENTS, "/shared") == []


@pytest.mark.parametrize(
    ("selector", "is_used"),
    [
        ("mlx5_0:1,mlx5_10:1", False),
        ("=mlx5_0,mlx5_11", False),
        ("^mlx5_1", False),
        ("eth0", False),
        ("mlx5_0:1,mlx5_1:1", True),
        ("=mlx5_1", True),
        ("^=mlx5_0", True),
        ("mlx5", True),
        ("all", True),
    ],
)
def test_a_port_that_is_down_counts_only_if_the_workers_select_it(selector, is_used):
    requirements = [REQUIREMENTS[0]._replace(rdma_selectors=frozenset([selector]))] * 3
    facts = [build_facts(), build_facts(rdma={"mlx5_0:1": True, "mlx5_1:1": False}), build_facts()]

    assert [problem.rule for problem in find_problems(facts, requirements, "/shared")] == ["node-rdma"] * is_used


def test_page_cache_in_coherent_memory_does_not_count_as_busy():
    facts = build_busy_facts(0)
    facts["gpus"][0]["has_coherent_memory"] = True
    assert find_problems([facts] * 3, REQUIREMENTS, "/shared") == []

    facts["gpus"][0]["processes"] = ["python3 (pid 7)"]
    assert find_problems([facts] * 3, REQUIREMENTS, "/shared")


def test_rdma_ports_are_read_from_sysfs(tmp_path):
    for device, state in (("mlx5_0", "4: ACTIVE\n"), ("mlx5_1", "1: DOWN\n")):
        (tmp_path / device / "ports/1").mkdir(parents=True)
        (tmp_path / device / "ports/1/state").write_text(state)

    assert read_rdma_ports(tmp_path) == {"mlx5_0:1": True, "mlx5_1:1": False}
