"""A daemon in the test's own process, on a real lab, with its own jobs directory."""

import contextlib
import shutil
from pathlib import Path

import yaml

from orchestrator.daemon.service import Daemon
from orchestrator.daemon.timeouts import DaemonTimeouts
from orchestrator.model.job import INACTIVE_STATES, Submission
from tests.support.lab import MODEL
from tests.support.wait import wait_until, wait_until_async


def create_script_recipe(script="true", *, nodes=1, **keys):
    """Return a recipe that runs one shell script, and so finishes within a second."""
    service = {"name": "main", "command": ["sh", "-c", script], "terminal": True, "nodes": nodes}
    return {
        "schema": 2,
        "name": "script",
        "model": {"path": "/tmp", "container": "lab"},
        "frontend": {"type": "none"},
        "dynamo": {"install": False},
        "services": [service],
        "policy": {"retry_backoff_s": 0, "restarts_in_allocation": 0},
    } | keys


def create_serving_recipe(model=f"hf:{MODEL}", **benchmark):
    """Return a recipe with one mocker behind Dynamo's frontend. Its prefix cache is off, so it can be reused."""
    return {
        "schema": 2,
        "name": "serving",
        "model": {"path": str(model), "container": "lab", "precision": "bf16"},
        "engine": {"type": "mocker", "speedup_ratio": 10, "enable_prefix_caching": False},
        "roles": {"agg": {"nodes": 1, "workers": 1, "gpus": 8}},
        "frontend": {"type": "dynamo", "enable_multiple_frontends": False},
        "dynamo": {"install": False},
        "policy": {"retry_backoff_s": 0},
        "benchmark": {"type": "sa-bench", "isl": 32, "osl": 8, "concurrencies": [1], "num_prompts_mult": 2}
        | {"use_chat_template": False}
        | benchmark,
    }


def create_sweep(base, **overrides):
    return {"base": base} | {f"override_{name}": keys for name, keys in overrides.items()}


class DaemonHarness:
    def __init__(self, lab, directory, **cluster):
        self.lab = lab
        self.directory = Path(directory)
        self.home = self.directory / "home"
        self.jobs_dir = self.directory / "jobs"
        self.env = lab.env
        self.daemon = None
        self.timeouts = DaemonTimeouts()
        self.directory.mkdir(exist_ok=True)
        self.set_cluster(**cluster)

    def set_cluster(self, **keys):
        self.cluster = self.lab.write_cluster_file(self.directory, **{"jobs_dir": str(self.jobs_dir)} | keys)

    async def start(self):
        self.daemon = await Daemon(self.home, self.timeouts).__aenter__()
        return self

    async def stop(self):
        daemon, self.daemon = self.daemon, None
        await daemon.__aexit__()

    async def restart(self, **timeouts):
        await self.stop()
        self.timeouts = DaemonTimeouts(**timeouts)
        await self.start()

    @contextlib.asynccontextmanager
    async def open(self):
        """Cancel all unfinished jobs on exit, so that the lab is free for the next test."""
        await self.start()
        try:
            yield self
        finally:
            if self.daemon is None:
                await self.start()
            await self.daemon.cancel_jobs([job.job for job in (await self.daemon.list_jobs(limit=1000)).jobs])
            await self.stop()

    def create_submission(self, recipe, *, env=None, **options):
        text = yaml.safe_dump(recipe, sort_keys=False)
        env = self.env | (env or {})
        return Submission(text=text, cluster=str(self.cluster), env=env, cwd=str(self.directory), **options)

    async def submit(self, recipe, **options):
        submitted = await self.daemon.submit_jobs(self.create_submission(recipe, **options))
        assert not submitted.refused, submitted.refused
        return submitted

    async def submit_job(self, recipe, **options):
        (job,) = (await self.submit(recipe, **options)).jobs
        return job.job

    async def wait_for_condition(self, job, condition):
        """Return the job's view once it satisfies `condition`. Fail if the job becomes inactive first."""

        async def get_matching_view():
            view = await self.daemon.get_job(job)
            assert condition(view) or view.state not in INACTIVE_STATES, f"{view.state}: {view.reason} {view.cause}"
            await self.daemon.get_job(job, after=view.revision, wait_s=0 if condition(view) else 1)
            return view if condition(view) else None

        return await wait_until_async(get_matching_view, interval_s=0, timeout_s=150, description=f"job {job}")

    async def wait_for_state(self, job, state):
        return await self.wait_for_condition(job, lambda view: view.state == state)

    def list_slurm_jobs(self, *jobs):
        """Return every Slurm job that was submitted for one of `jobs`."""
        return [
            slurm_job
            for slurm_job in self.lab.list_slurm_jobs()
            if any(f":{job}:" in slurm_job.comment for job in jobs)
        ]

    def create_gate(self, name="gate"):
        """Return a shell command that blocks until a file exists, and that file's path."""
        path = self.directory / name
        return f"until [ -e {path} ]; do sleep 0.05; done", path

    def wrap_sbatch(self, body):
        """Put a script before `sbatch` on the submitter's PATH. `$REAL` is Slurm's own."""
        directory = self.directory / "bin"
        directory.mkdir(exist_ok=True)
        real = shutil.which("sbatch", path=self.lab.env["PATH"])
        passed = 'case "$*" in *--test-only*|*--version*) exec $REAL "$@";; esac'
        (directory / "sbatch").write_text(f"#!/bin/sh\nREAL={real}\n{passed}\n{body}\n")
        (directory / "sbatch").chmod(0o755)
        self.env = self.env | {"PATH": f"{directory}:{self.env['PATH']}"}

    @contextlib.contextmanager
    def occupy_all_nodes(self):
        """Keeps every node busy, so that jobs stay pending."""
        every_node = ("--exclusive", f"--nodes={len(self.lab.nodes)}", "--output=/dev/null")
        blocker = self.lab.run_command("sbatch", "--parsable", *every_node, "--wrap=exec sleep 600").stdout.strip()
        try:
            wait_until(
                lambda: any(slurm_job.id == blocker and slurm_job.nodes for slurm_job in self.lab.list_slurm_jobs())
            )
            yield
        finally:
            self.lab.run_command("scancel", blocker)
