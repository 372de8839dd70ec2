"""The EGM store's planned command, with stand-ins for Mooncake, which needs NVLink, and for sysfs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.engines.errors import PlanError
from orchestrator.in_image import mooncake_egm_store
from tests.support.planning import make_recipe, preview_recipe

CLIENT_CONFIG = {"protocol": "nvlink", "metadata_server": "P2PHANDSHAKE"}
MOONCAKE_STORE = '''
import os

class MooncakeDistributedStore:
    def setup(self, config):
        """enable_egm_store_pool"""
        return int(int(config["global_segment_size"]) > int(os.environ["MAX_GIB"]) << 30)

    def close(self):
        os.write(1, b"closed\\n")
'''


def plan_store(egm, client_config=CLIENT_CONFIG):
    services = [
        {"name": "master", "type": "mooncake-master", "options": {"store_config": client_config}},
        {"name": "dram", "type": "mooncake-store", "options": {"egm": egm}},
    ]
    return next(
        step for step in preview_recipe(make_recipe(engine="vllm", services=services)).steps if "dram" in step.name
    )


def start_store(directory, max_gib, **egm):
    """Sockets 0 and 1 each have 100 GiB free and 100 GiB of page cache. Node 2 is a GPU's memory."""
    cpu, gib = min(os.sched_getaffinity(0)), 1 << 20
    for node, cpus in enumerate((f"{cpu}", f"{cpu}-{cpu}", "")):
        (directory / f"node{node}").mkdir()
        (directory / f"node{node}/cpulist").write_text(f"{cpus}\n")
        fields = {"MemFree": 100 * gib, "FilePages": 110 * gib, "Shmem": 10 * gib}
        (directory / f"node{node}/meminfo").write_text("".join(f"Node {node} {k}: {v} kB\n" for k, v in fields.items()))
    (directory / "mooncake").mkdir()
    (directory / "mooncake/store.py").write_text(MOONCAKE_STORE)
    source = Path(mooncake_egm_store.__file__).read_text().replace("/sys/devices/system/node", str(directory))
    (directory / "script.py").write_text(source)
    step = plan_store({"lend_gib_per_socket": 400, "reclaim_page_cache": False} | egm)
    command, env = [sys.executable, directory / "script.py", *step.argv[2:]], step.env | {"MAX_GIB": str(max_gib)}
    return step, subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize(("max_gib", "mounted_gib"), [(400, "136.0"), (100, "80.0")])
def test_each_socket_mounts_what_it_can_spare_until_it_is_terminated(tmp_path, max_gib, mounted_gib):
    step, process = start_store(tmp_path, max_gib)
    with process:
        output = ""
        while not re.search(step.ready[0].target, output) and (line := process.stdout.readline()):
            output += line
        process.terminate()
        output += process.stdout.read()

    assert sorted(re.findall(r"socket (\d): mounting (\S+) GiB returned 0", output)) == [
        ("0", mounted_gib),
        ("1", mounted_gib),
    ]
    assert (process.returncode, output.count("closed")) == (0, 2)


@pytest.mark.parametrize(
    ("max_gib", "egm", "message"),
    [(1, {}, "could not mount"), (400, {"reserve_gib_per_socket": 190}, "leaves less than min_lend_gib")],
)
def test_a_socket_that_cannot_lend_fails_the_store(tmp_path, max_gib, egm, message):
    step, process = start_store(tmp_path, max_gib, **egm)

    output, _ = process.communicate(timeout=60)

    assert process.returncode == 1
    assert message in output
    assert not re.search(step.ready[0].target, output)


@pytest.mark.parametrize(
    ("egm", "client_config", "message"),
    [
        ({"lend_gib": 100}, CLIENT_CONFIG, "unknown field `lend_gib`"),
        ({"lend_gib_per_socket": 8}, CLIENT_CONFIG, "below min_lend_gib"),
        ({"lend_gib_per_socket": 100}, {"protocol": "rdma"}, "could not reach its segments"),
    ],
)
def test_invalid_options_are_rejected_with_their_line(egm, client_config, message):
    with pytest.raises(PlanError, match=rf"recipe\.yaml:\d+: .*{message}"):
        plan_store(egm, client_config)
