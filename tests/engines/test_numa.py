"""The NUMA script, with stand-ins for nvidia-smi, numactl and sysfs."""

import os
import subprocess

import pytest

from orchestrator.engines.errors import PlanError
from orchestrator.engines.numa import NUMA_SCRIPT_NAME
from tests.support.planning import index_steps, make_recipe, preview_recipe


def run_rank(directory, memory_policy, local_rank):
    """The step has GPUs 2 and 3. GPU 2 has no NUMA node, and GPU 3 is on node 1."""
    engine = {"type": "trtllm", "numa_cpu_bind": True, "numa_memory_bind": memory_policy}
    plan = preview_recipe(make_recipe(engine=engine))
    argv = index_steps(plan)["agg-0"].argv
    for name, text in {
        NUMA_SCRIPT_NAME: plan.files[NUMA_SCRIPT_NAME].replace("/sys/bus/pci/devices", str(directory)),
        "nvidia-smi": '#!/bin/sh\necho "00000009:0${3#--id=}:0A.0"',
        "numactl": '#!/bin/sh\necho numactl "$@"',
        "0009:02:0a.0/numa_node": "-1",
        "0009:03:0a.0/numa_node": "1",
    }.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(f"{text}\n")
        (directory / name).chmod(0o755)
    options = argv[2 : argv.index("trtllm-llmapi-launch")]
    env = {"PATH": f"{directory}:{os.defpath}", "SLURM_LOCALID": str(local_rank), "CUDA_VISIBLE_DEVICES": "2,3"}
    command = ["bash", directory / NUMA_SCRIPT_NAME, *options, "echo", "engine"]
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("memory_policy", "local_rank", "expected"),
    [
        (False, 1, "numactl --cpunodebind=1 echo engine"),
        (True, 1, "numactl --cpunodebind=1 numactl -m 0,1 echo engine"),
        ("local", 1, "numactl --cpunodebind=1 --membind=1 echo engine"),
        ("preferred", 1, "numactl --cpunodebind=1 --preferred=1 echo engine"),
        (False, 0, "engine"),
    ],
)
def test_a_rank_is_bound_to_the_numa_node_of_its_gpu(tmp_path, memory_policy, local_rank, expected):
    assert run_rank(tmp_path, memory_policy, local_rank).stdout.strip() == expected


@pytest.mark.parametrize(("local_rank", "message"), [(0, "has no NUMA node"), (2, "has no GPU for local rank 2")])
def test_a_rank_whose_memory_cannot_be_bound_does_not_start(tmp_path, local_rank, message):
    result = run_rank(tmp_path, "local", local_rank)

    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_local_memory_policy_needs_cpu_binding():
    with pytest.raises(PlanError, match="needs each rank on its GPU's NUMA node"):
        preview_recipe(make_recipe(engine={"type": "trtllm", "numa_memory_bind": "preferred"}))
