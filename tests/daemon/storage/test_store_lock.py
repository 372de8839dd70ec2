"""Each account has one daemon, whichever login node and cluster a command uses."""

import json
import os

import pytest

from orchestrator.daemon.service import Daemon
from orchestrator.daemon.storage import daemon_discovery
from orchestrator.model.errors import ConflictError
from tests.support.daemon_harness import DaemonHarness, create_script_recipe


async def test_a_second_daemon_may_not_serve_the_same_jobs_directory(harness, tmp_path):
    await harness.daemon.attach_cluster(str(harness.cluster), env=harness.env)
    async with Daemon(tmp_path / "second-home") as second_daemon:
        with pytest.raises(ConflictError, match=os.uname().nodename):
            await second_daemon.submit_jobs(harness.create_submission(create_script_recipe()))


async def test_a_recent_heartbeat_from_another_login_node_is_respected_where_flock_does_not_reach(harness):
    await harness.daemon.attach_cluster(str(harness.cluster), env=harness.env)
    heartbeat = json.loads((harness.jobs_dir / "daemon.json").read_text()) | {"host": "login2"}
    await harness.stop()
    (harness.jobs_dir / "daemon.json").write_text(json.dumps(heartbeat))
    await harness.start()
    with pytest.raises(ConflictError, match="on login2"):
        await harness.submit_job(create_script_recipe())

    (harness.jobs_dir / "daemon.json").write_text(json.dumps(heartbeat | {"signed_at": 1.0}))
    await harness.wait_for_state(await harness.submit_job(create_script_recipe()), "succeeded")


async def test_no_daemon_starts_on_a_second_login_node_while_the_first_serves(harness, tmp_path, monkeypatch):
    def log_in(host, local_home):
        monkeypatch.setattr("socket.gethostname", lambda: host)
        monkeypatch.setattr(daemon_discovery, "get_default_home_directory", lambda: local_home)

    monkeypatch.setenv("HOME", str(tmp_path))
    await harness.daemon.attach_cluster(str(harness.cluster), env=harness.env)
    assert not (tmp_path / ".local").exists(), "a custom home publishes no discovery file"
    await harness.stop()

    log_in("login1", tmp_path / "one")
    async with Daemon(tmp_path / "one") as first:
        await first.attach_cluster(str(harness.cluster), env=harness.env)
        log_in("login2", tmp_path / "two")
        with pytest.raises(ConflictError, match="on login1"):
            await Daemon(tmp_path / "two").__aenter__()
    async with Daemon(tmp_path / "two") as second:
        await second.attach_cluster(str(harness.cluster), env=harness.env)


async def test_one_daemon_keeps_two_slurms_apart(make_lab, tmp_path):
    """Both assign the job id 1, and both have a node n01."""
    async with DaemonHarness(make_lab(1), tmp_path / "a", cluster="a").open() as a:
        b = DaemonHarness(make_lab(1), tmp_path / "b", cluster="b")
        b.daemon = a.daemon
        wait, gate = a.create_gate()
        jobs = [await harness.submit_job(create_script_recipe(wait)) for harness in (a, b)]
        views = [await a.wait_for_state(job, "running") for job in jobs]
        assert views[0].slurm_job_id == views[1].slurm_job_id

        await a.daemon.quarantine_nodes(["n01"], cluster=str(a.cluster), env=a.env, reason="fan")
        a.lab.run_command("scancel", views[0].slurm_job_id)
        await a.wait_for_state(jobs[0], "cancelled")
        gate.touch()

        await a.wait_for_state(jobs[1], "succeeded")
        await a.wait_for_state(await b.submit_job(create_script_recipe()), "succeeded")
