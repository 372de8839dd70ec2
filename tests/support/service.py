"""Drives a daemon through its public interfaces: the CLI, the Unix socket and the TCP port."""

import json
import os
import subprocess
import uuid
from typing import Self

import httpx

from orchestrator.api.token_store import TokenStore
from orchestrator.client.client import Client
from orchestrator.client.launch import stop_daemon
from orchestrator.host.service_directory import ServiceDirectory
from orchestrator.model.rest import Listener
from tests.support.jobs import replace_benchmark, write_cluster_with_programs, write_light_cluster, write_recipe
from tests.support.lab import CLI

SECRET = "hf_PlantedSecret0123456789"
RECIPE_SECRET = "planted-in-the-recipe-42"
HTML_INJECTION = "<img src=x onerror=alert(1)>"


class DaemonUnderTest:
    def __init__(self, home, env=None):
        self.root = home
        self.env = env or {**os.environ, "SLURMSERVE_HOME": str(home)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_):
        if (self.root / "service").exists():
            stop_daemon(self.home)

    @property
    def home(self):
        return ServiceDirectory(self.root)

    @property
    def client(self):
        return Client.local(self.root)

    def start(self, *arguments, env=None, **options):
        """Start the CLI without waiting for it."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        return subprocess.Popen([*CLI, *map(str, arguments)], env={**self.env, **(env or {})}, **options)

    def run(self, *arguments, status=0, **options):
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate(timeout=200)
        assert process.returncode == status, stdout + stderr
        assert "Traceback" not in stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def json(self, *arguments, **options):
        return [json.loads(line) for line in self.run(*arguments, "--json", **options).stdout.splitlines()]

    def connect_socket(self):
        self.client.info()
        transport = httpx.HTTPTransport(uds=self.home.socket_address, verify=False)
        return httpx.Client(transport=transport, base_url="http://localhost", timeout=90)

    def get_url(self):
        return self.client.info().url or self.client.listen(Listener(address="0")).url

    def create_token(self, scope="full"):
        return TokenStore(self.home).create_token(uuid.uuid4().hex, scope)

    def connect_tcp(self, token=None):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(base_url=self.get_url(), headers=headers, trust_env=False, timeout=90, verify=False)


class PopulatedDaemon(DaemonUnderTest):
    """`succeeded_job` has two valid points. A worker of `failed_job` printed secrets and markup, then exited."""

    def __init__(self, lab, directory):
        super().__init__(lab.home, {**lab.env, "HF_TOKEN": SECRET})
        self.lab = lab
        self.directory = directory
        self.light_cluster = write_light_cluster(lab, directory)
        self.run("daemon", "start")
        recipe_secret = {"environment": {"MY_API_KEY": RECIPE_SECRET}}
        valid_recipe = self.write_recipe({"name": "good", "benchmark": {"concurrencies": [1, 2]}}, recipe_secret)
        failing_recipe = self.write_recipe({"name": HTML_INJECTION}, recipe_secret)
        waiting = self.start("submit", valid_recipe, "--cluster", "lab", "--wait", "--tag", "first")
        self.failed_submission = self.run(
            "submit", failing_recipe, "--cluster", self._create_failing_cluster(), "--wait", status=1
        )
        self.succeeded_stdout, self.succeeded_stderr = waiting.communicate(timeout=200)
        assert waiting.returncode == 0, self.succeeded_stdout + self.succeeded_stderr
        jobs = {job.state: job for job in self.client.jobs().jobs}
        self.succeeded_job, self.failed_job = (self.client.job(jobs[state].job) for state in ("succeeded", "failed"))

    def _create_failing_cluster(self):
        directory = self.directory / "failing"
        directory.mkdir()
        program = directory / "python3"
        program.write_text(
            f"""#!/bin/sh
            case "$*" in *decode*) ;; *) exec {self.directory}/light/python3 "$@" ;; esac
            env; seq 30000
            echo 'Traceback (most recent call last):'
            echo "RuntimeError: {HTML_INJECTION} was refused with $HF_TOKEN and $MY_API_KEY"
            exit 3
            """
        )
        program.chmod(0o755)
        return write_cluster_with_programs(self.lab, directory, directory)

    def write_recipe(self, *layers):
        return write_recipe(self.directory, *layers)

    def write_command_recipe(self, script, *layers):
        """For the `light` cluster: a quick deployment, with this script as its benchmark."""
        return self.write_recipe(replace_benchmark({"type": "custom", "command": script}), *layers)

    def write_gated_recipe(self, *layers):
        """Return a recipe and a path. The job prints `before`, waits until the path exists, and prints `after`."""
        gate = self.directory / f"gate-{uuid.uuid4().hex}"
        script = f"echo before; until [ -e {gate} ]; do sleep 0.05; done; echo after"
        return self.write_command_recipe(script, *layers), gate

    def submit_jobs(self, *arguments):
        return [line["job"] for line in self.json("submit", *arguments, "--cluster", self.light_cluster)]

    def submit_pending_jobs(self, *layers, count=1):
        """Submit jobs that stay pending in Slurm for a day, and return their ids."""
        recipes = [self.write_recipe({"sbatch_directives": {"begin": "now+1day"}}, *layers) for _ in range(count)]
        return self.submit_jobs(*recipes)
