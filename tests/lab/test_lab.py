import concurrent.futures
import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

from orchestrator.config.cluster_loader import load_cluster
from orchestrator.host.paths import get_shipped_directory
from orchestrator.host.service_directory import ServiceDirectory
from orchestrator.lab import programs
from orchestrator.lab.machine import LabError, LabMachine, kill_machines
from tests.support.lab import CLI, LabUnderTest
from tests.support.wait import wait_until

both_variants = pytest.mark.parametrize("rootless", [False, True], ids=["namespaces", "rootless"])


@pytest.fixture
def create_lab(tmp_path):
    """A factory of labs that are not started yet."""
    labs = []
    yield lambda name: labs.append(LabUnderTest(tmp_path / name)) or labs[-1]
    for lab in labs:
        lab.stop_cluster()


def run_lab_command(lab, *arguments, **env):
    variables = {**os.environ, "SLURMSERVE_HOME": str(lab.home), **env}
    return subprocess.run([*CLI, "lab", *arguments], env=variables, capture_output=True, text=True)


def find_lab_processes(configuration):
    """Every process of a lab or of its jobs has the lab's SLURM_CONF."""
    pids = []
    for environ in Path("/proc").glob("[0-9]*/environ"):
        try:
            if f"SLURM_CONF={configuration}\0".encode() in environ.read_bytes():
                pids.append(int(environ.parent.name))
        except OSError:
            continue
    return pids


def start_job_with_an_orphan(lab, node):
    script = "srun sh -c 'setsid -f sleep 601 >/dev/null 2>&1'; sleep 602"
    lab.run_command("sbatch", "--no-requeue", "-w", node, "-o", "/dev/null", "--wrap", script)
    wait_until(lambda: "sleep 602" in lab.list_job_processes().values())


@both_variants
def test_nodes_run_steps_on_their_gpus_and_reach_this_machine(make_lab, rootless):
    lab = make_lab(2, rootless=rootless)
    with socket.create_server((lab.topology.network.host_address, 0)) as server:
        connect = f"exec 3<>/dev/tcp/{lab.topology.network.host_address}/{server.getsockname()[1]}"
        script = f'{connect} && echo "$SLURMD_NODENAME $(hostname) $CUDA_VISIBLE_DEVICES"'
        output = lab.run_command("srun", "-N2", "--gpus-per-node=8", "bash", "-c", script).stdout

    assert sorted(output.splitlines()) == [
        f"{node} {socket.gethostname() if rootless else node} 0,1,2,3,4,5,6,7" for node in ("n01", "n02")
    ]
    cluster = load_cluster(str(lab.cluster_file), cwd=lab.home, env={})
    assert (cluster.shared_ports, cluster.containers["lab"]) == (rootless, "none")
    assert Path(cluster.jobs_dir).is_relative_to(lab.home)


@both_variants
def test_down_leaves_no_process_and_no_link(make_lab, rootless):
    lab = make_lab(2, rootless=rootless)
    start_job_with_an_orphan(lab, "n02")
    configuration, link = lab.variables["SLURM_CONF"], lab.topology.network.link
    started = find_lab_processes(configuration)
    assert len(started) >= 8
    interface = link and socket.if_nametoindex(link)

    assert run_lab_command(lab, "down").stdout == "The lab is down.\n"

    assert find_lab_processes(configuration) == []
    assert interface not in dict(socket.if_nameindex())
    assert not lab.cluster_file.exists()
    assert (run_lab_command(lab, "down").returncode, run_lab_command(lab, "status").returncode) == (0, 1)


@both_variants
def test_power_off_kills_all_processes_on_the_node_and_it_boots_again(make_lab, rootless):
    lab = make_lab(2, rootless=rootless)
    start_job_with_an_orphan(lab, "n02")
    before = lab.list_node_processes("n02")

    lab.run_cli("lab", "power-off", "n02")

    assert set(before).isdisjoint(find_lab_processes(lab.variables["SLURM_CONF"]))
    assert lab.list_node_processes("n01")
    lab.run_cli("lab", "boot", "n02")
    wait_until(lambda: lab.list_slurm_jobs()[0].has_ended)
    assert lab.run_command("srun", "-w", "n02", "printenv", "SLURMD_NODENAME").stdout == "n02\n"


def test_an_isolated_node_keeps_running_and_is_unreachable_until_reconnected(make_lab):
    lab = make_lab(2, rootless=False)
    slurmd = (lab.get_node_address("n02"), lab.topology.network.get_node_port(2))
    from_n01 = lab.build_node_command("n01", "timeout", "{}", "bash", "-c", f"exec 3<>/dev/tcp/n02/{slurmd[1]}")

    lab.isolate_node("n02")
    assert lab.list_node_processes("n02")
    assert subprocess.run([word.replace("{}", "0.5") for word in from_n01]).returncode

    lab.reconnect_node("n02")
    wait_until(lambda: subprocess.run([word.replace("{}", "5") for word in from_n01]).returncode == 0)


def test_jobs_outlive_a_restart_of_the_controller_and_ids_a_restart_of_the_lab(make_lab):
    lab = make_lab(2)
    start_job_with_an_orphan(lab, "n01")

    lab.run_cli("lab", "restart-controller")
    assert [(job.id, job.state) for job in lab.list_slurm_jobs()] == [("1", "RUNNING")]

    lab.stop_cluster()
    lab.start_cluster(1)
    assert lab.run_command("srun", "printenv", "SLURM_JOB_ID").stdout == "2\n"


@both_variants
def test_labs_that_start_at_once_share_nothing(lab, create_lab, rootless):
    if not rootless:
        lab.require_namespaces()
    labs = [create_lab(f"home{n}") for n in range(4)]

    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        started = list(pool.map(lambda each: each.start_cluster(1, rootless=rootless), [labs[0], *labs]))

    assert sorted(started) == [False, True, True, True, True]
    assert len({each.topology.network for each in labs}) == 4
    assert [each.get_node_states() for each in labs] == [{"n01": "idle"}] * 4


def test_a_long_home_with_spaces_works_and_a_second_up_is_harmless(create_lab):
    lab = create_lab("a home, with a $long name" * 6)
    assert run_lab_command(lab, "up", "--nodes", "2").returncode == 0
    alias, nodes = Path(lab.topology.short_path).parent, lab.list_node_processes("n01")

    assert "already up" in run_lab_command(lab, "up").stdout
    assert "lab down" in run_lab_command(lab, "up", "--nodes", "3").stderr
    assert lab.list_node_processes("n01") == nodes
    assert [node["state"] for node in json.loads(run_lab_command(lab, "status", "--json").stdout)["nodes"]] == [
        "idle"
    ] * 2
    shell = f"{run_lab_command(lab, 'env').stdout}\nsrun -N2 printenv SLURMSERVE_HOME"
    assert subprocess.check_output(["sh", "-c", shell], text=True) == f"{lab.home}\n" * 2

    run_lab_command(lab, "down")
    assert not alias.exists()


def test_up_replaces_a_lab_whose_controller_has_died(make_lab):
    lab = make_lab(1)
    survivors = lab.list_node_processes("n01")
    kill_machines([LabMachine("controller", lab.directory)])

    assert lab.start_cluster(1)
    assert set(survivors).isdisjoint(find_lab_processes(lab.variables["SLURM_CONF"]))
    assert lab.get_node_states() == {"n01": "idle"}


def test_a_failed_start_shows_the_cause_and_leaves_nothing(create_lab):
    lab = create_lab("home")

    with pytest.raises(LabError, match="NoSuchKey"):
        lab.start_cluster(1, extra_conf="NoSuchKey=1")

    assert not lab.is_up and not (lab.directory / "run").exists()


def test_missing_programs_are_named_with_their_packages(create_lab, monkeypatch):
    monkeypatch.setattr(programs, "get_search_path", lambda: "/nowhere")

    with pytest.raises(LabError, match=r"apt-get install munge slurmctld .* nats-server"):
        create_lab("home").start_cluster()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a directory's owner")
def test_a_home_that_another_account_made_is_refused(create_lab):
    lab = create_lab("home")
    lab.home.mkdir()
    os.chown(lab.home, 12345, 12345)

    assert "belongs to another account" in run_lab_command(lab, "up").stderr


def test_down_stops_the_daemon_and_its_jobs_do_not_come_back(make_lab, tokenizer_dir):
    lab = make_lab(2)
    submit = ("submit", get_shipped_directory("topologies") / "lab-disagg.yaml", "--set", f"model.path={tokenizer_dir}")
    (running,) = lab.run_json(*submit, "--serve-only")
    wait_until(lambda: "dynamo.mocker" in str(lab.list_job_processes()))
    (waiting,) = lab.run_json(*submit, "--no-reuse")
    configuration = lab.variables["SLURM_CONF"]

    lab.run_cli("lab", "down")

    assert ServiceDirectory(lab.home).get_daemon_pid() is None
    wait_until(lambda: not find_lab_processes(configuration))
    lab.start_cluster(2)
    assert [lab.run_json("status", job["job"])[0]["state"] for job in (running, waiting)] == ["cancelled"] * 2


def test_it_runs_on_a_machine_with_only_cgroup_v2(lab, create_lab):
    lab.require_namespaces()
    other_lab = create_lab("home")
    mount = "mount -t cgroup2 none /sys/fs/cgroup && mount -o remount,bind,ro /sys/fs/cgroup"
    script = f'{mount} && exec "$@" lab up --nodes 1'

    lab.run_command("unshare", "--mount", "sh", "-c", script, "-", *CLI, env={"SLURMSERVE_HOME": str(other_lab.home)})

    assert other_lab.run_command("srun", "stat", "-f", "-c", "%T", "/sys/fs/cgroup").stdout == "cgroup2fs\n"
