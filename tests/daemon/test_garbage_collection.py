"""`gc` on the directories of ended jobs, and next to a running job."""

from pathlib import Path

import pytest

from orchestrator.daemon.service import Daemon
from tests.support.daemon_harness import create_script_recipe
from tests.support.released import extract_release
from tests.support.service import DaemonUnderTest
from tests.support.wait import wait_until_async


def list_files(directory):
    return {path for path in directory.rglob("*") if not path.is_dir() or path.is_symlink()}


@pytest.fixture
def jobs(tmp_path):
    return {name: tmp_path / "jobs" / job for name, job in extract_release(tmp_path)["jobs"].items()}


async def test_gc_removes_exactly_what_its_dry_run_lists_and_no_commands_output(tmp_path, jobs):
    logs = jobs["custom"] / "attempts/1/logs"
    (logs / "stacks").mkdir()
    (logs / "stacks/profile.txt").touch()
    before, outputs = list_files(tmp_path / "jobs"), list_files(tmp_path / "outputs")

    async with Daemon(tmp_path / "home") as daemon:
        listed = await daemon.collect_garbage(older_than_s=0, dry_run=True)
        assert list_files(tmp_path / "jobs") == before
        assert await daemon.collect_garbage(older_than_s=0) == listed

    removed = before - list_files(tmp_path / "jobs")
    assert removed == set(map(Path, listed.paths))
    assert {path.name for path in removed} == {
        *("etcd.out", "n01_agent.out", "n01_agg_w0.out", "n01_frontend_0.out", "supervisor.log")
    }
    assert (logs / "results.log").read_text() == (logs / "results.out").read_text() == "score 0.5\n"
    assert list_files(tmp_path / "outputs") == outputs


async def test_gc_of_results_keeps_a_users_files_linked_directories_and_damaged_jobs(tmp_path, jobs):
    own_files = {jobs["succeeded"] / "notes.md", jobs["custom"] / "attempts/1/plot.png"}
    for path in own_files:
        path.touch()
    (jobs["failed"] / "spec.json").write_text("")
    before, outputs = list_files(tmp_path / "jobs"), list_files(tmp_path / "outputs")

    async with Daemon(tmp_path / "home") as daemon:
        listed = await daemon.collect_garbage(older_than_s=0, results=True, dry_run=True)
        assert await daemon.collect_garbage(older_than_s=0, results=True) == listed
        assert [view.directory for view in (await daemon.list_jobs()).jobs] == [str(jobs["failed"])]

    assert before - list_files(tmp_path / "jobs") == set(map(Path, listed.paths))
    assert set(map(Path, listed.kept_paths)) == own_files
    assert {name for name, path in jobs.items() if path.exists()} == {"succeeded", "custom", "failed"}
    assert list_files(tmp_path / "outputs") == outputs


def test_the_dry_run_prints_each_path(tmp_path, jobs):
    with DaemonUnderTest(tmp_path / "home") as service:
        *paths, summary = service.run("gc", "--older-than", "0s", "--dry-run").stdout.splitlines()
    assert summary.startswith(f"Would remove {len(paths)} files")
    assert str(jobs["custom"] / "attempts/1/logs/etcd.out") in paths


async def test_gc_and_recovery_work_on_a_remote_login_node(tmp_path, jobs, sshd):
    (jobs["failed"] / "job.json").write_text("")
    profile = tmp_path / "remote.yaml"
    profile.write_text(f"ssh: login\njobs_dir: {tmp_path}/jobs\n")
    (tmp_path / "jobs/daemon.json").unlink()

    async with Daemon(tmp_path / "laptop-home") as daemon:
        await daemon.attach_cluster(str(profile))
        await daemon.collect_garbage(older_than_s=0, results=True)
        [remaining] = (await daemon.list_jobs()).jobs
        assert (remaining.state, [file.path for file in remaining.damaged_files]) == (
            "failed",
            [str(jobs["failed"] / "job.json")],
        )
    assert [name for name, path in jobs.items() if path.exists()] == ["failed"]


async def test_gc_removes_old_logs_and_results_only_when_asked(harness):
    running = await harness.submit_job(create_script_recipe("echo going; exec sleep 600"))
    view = await harness.wait_for_state(await harness.submit_job(create_script_recipe("echo done")), "succeeded")
    log, result = Path(view.attempts[0].directory, "supervisor.log"), Path(view.steps[0].log)
    await harness.wait_for_state(running, "running")

    assert (await harness.daemon.collect_garbage(older_than_s=3600)).jobs == ()

    async def list_collectable():
        return (await harness.daemon.collect_garbage(older_than_s=0, dry_run=True)).jobs

    assert await wait_until_async(list_collectable) == (view.job,) and log.exists()
    assert (await harness.daemon.collect_garbage(older_than_s=0)).freed_bytes > 0
    assert not log.exists() and result.exists() and (await harness.daemon.get_job(view.job)).state == "succeeded"

    await harness.daemon.collect_garbage(older_than_s=0, results=True)
    assert not Path(view.directory).exists()
    assert [job.job for job in (await harness.daemon.list_jobs()).jobs] == [running]
