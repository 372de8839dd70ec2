"""A lab with helpers for tests, and the tokenizer and environments that tests share."""

import contextlib
import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from orchestrator.host.hub import download_snapshot
from orchestrator.host.local import LocalHost
from orchestrator.lab import network, programs
from orchestrator.lab.cluster import LabCluster
from orchestrator.lab.engines import install_programs
from orchestrator.lab.environments import DYNAMO_VERSION, build_dynamo_spec, install_environment
from orchestrator.model.job import FINAL_STATES
from orchestrator.slurm import parsing
from orchestrator.slurm.client import SlurmClient
from tests.support.shared import CHECKOUT
from tests.support.wait import wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = CHECKOUT / ".cache"
CLI = (sys.executable, "-m", "orchestrator")


class LabUnderTest(LabCluster):
    @property
    def env(self):
        """A complete environment in which slurmserve and Slurm's commands use this lab."""
        path = f"{Path(sys.executable).parent}:{programs.get_search_path()}"
        return {**os.environ, "PATH": path, **self.variables}

    @property
    def slurm(self):
        return SlurmClient(LocalHost(), {"SLURM_CONF": self.variables["SLURM_CONF"]})

    def build_node_command(self, node, *argv):
        """Return the command line that runs `argv` on `node`, outside Slurm."""
        namespaces = ("--net", "--uts", "--mount", "--pid", "--root", "--wd")
        return ["nsenter", f"--target={self._get_namespace_pids(node)[1]}", *namespaces, *argv]

    def run_cli(self, *arguments, check=True, env=None, **options):
        """Run the CLI. With `check`, a failure fails the test and shows the output."""
        return self.run_command(*CLI, *arguments, check=check, env=env, **options)

    def run_json(self, *arguments, **options):
        """Run the CLI with --json, and return the list of objects that it printed."""
        return [json.loads(line) for line in self.run_cli(*arguments, "--json", **options).stdout.splitlines()]

    def run_command(self, *argv, check=True, env=None, timeout=200, **options):
        """Run any program, such as scontrol, as on the login node."""
        result = subprocess.run(
            list(map(str, argv)),
            env={**self.env, **(env or {})},
            capture_output=True,
            text=True,
            timeout=timeout,
            **options,
        )
        assert not (check and result.returncode), (
            f"{result.args} exited {result.returncode}\n{result.stdout}{result.stderr}"
        )
        return result

    def list_slurm_jobs(self):
        """Return all Slurm jobs of this lab, including finished ones, oldest first."""
        fields = f":0{parsing.SEPARATOR},".join(parsing.SQUEUE_FIELDS) + ":0"
        result = self.run_command("squeue", "-h", "-t", "all", "-O", fields, env={"SLURM_TIME_FORMAT": "%s"})
        return sorted(parsing.parse_jobs(parsing.split_job_rows(result.stdout)).values(), key=lambda job: int(job.id))

    def list_job_processes(self):
        """Map the PID of each process on the nodes, except Slurm's daemons, to its command line."""
        command_lines = {}
        for pid in (pid for node in self.nodes for pid in self.list_node_processes(node)):
            with contextlib.suppress(OSError):
                line = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ").strip()
                if line and not Path(line.split()[0]).name.startswith(("slurmd", "slurmstepd")):
                    command_lines[pid] = line
        return command_lines

    def write_cluster_file(self, directory, **keys):
        """Write a copy of the lab's profile with `keys` replaced, and return its path for --cluster."""
        path = Path(directory) / "cluster.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(self.cluster_file.read_text()) | keys))
        return path

    def wait_until_idle(self):
        wait_until(lambda: all(job.has_ended for job in self.list_slurm_jobs()))

    def require_namespaces(self):
        if self.is_rootless:
            pytest.skip("needs a lab with network namespaces, which takes root")


@contextlib.contextmanager
def start_lab(nodes=4, *, rootless=None, **options):
    """Yield a lab in a temporary home, which is removed afterwards unless SLURMSERVE_TEST_KEEP is set."""
    if rootless is False and not network.can_make_namespaces():
        pytest.skip("needs a lab with network namespaces, which takes root")
    lab = LabUnderTest(Path(tempfile.mkdtemp(prefix="ss-test-", dir="/tmp")))
    try:
        lab.start_cluster(nodes, rootless=rootless, **options)
        yield lab
    finally:
        # Stop it through the CLI, which also stops the daemon, and then directly in case the CLI is broken.
        subprocess.run([*CLI, "lab", "down"], env={**os.environ, "SLURMSERVE_HOME": str(lab.home)})
        lab.stop_cluster()
        if not os.environ.get("SLURMSERVE_TEST_KEEP"):
            shutil.rmtree(lab.home, ignore_errors=True)


@contextlib.contextmanager
def hold_lock(name):
    """Hold an exclusive lock among all test processes of this checkout."""
    CACHE.mkdir(exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def use_engine_exclusively(lab):
    """Keep other tests from running a real engine until all jobs end: each uses gigabytes and two cores."""
    with hold_lock("real-engine"):
        try:
            yield lab
        finally:
            if unfinished := [job["job"] for job in lab.run_json("status") if job["state"] not in FINAL_STATES]:
                lab.run_cli("cancel", *unfinished, check=False)
            lab.wait_until_idle()


@contextlib.contextmanager
def open_cached_directory(name):
    """Yield a directory in the checkout's cache, and whether the caller must fill it."""
    marker = CACHE / f"{name}.done"
    with hold_lock(name):
        yield CACHE / name, not (marker.exists() and (CACHE / name).exists())
        marker.touch()


def get_tokenizer_directory():
    """Return a directory with the lab model's tokenizer and configuration, without its weights."""
    with open_cached_directory("SmolLM2-135M-Instruct") as (directory, is_new):
        if is_new:
            files = ["config.json", "generation_config.json", "special_tokens_map.json", "tokenizer*.json"]
            download_snapshot(MODEL, local_dir=directory, allow_patterns=files)
    return directory


def install_engine(engine):
    """Return the bin directory of the lab's environment with `engine`. vLLM's tests are opt-in."""
    if engine == "vllm" and not os.environ.get("SLURMSERVE_TEST_VLLM"):
        pytest.skip("set SLURMSERVE_TEST_VLLM=1")
    return install_programs(engine)


def install_dynamo(version=DYNAMO_VERSION):
    """Return the bin directory of a virtual environment with Dynamo `version` and without slurmserve."""
    return install_environment(build_dynamo_spec(version))
