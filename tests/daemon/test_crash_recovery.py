"""No job is lost or run twice, whatever happens to the daemon, its index or Slurm's controller."""

import asyncio
import errno
import json
import shutil
import sys
from pathlib import Path

import pytest

from orchestrator.daemon.timeouts import DaemonTimeouts
from orchestrator.host.local import LocalHost
from orchestrator.model.codec import encode_json
from orchestrator.model.errors import SlurmserveError
from tests.support.daemon_harness import DaemonHarness, create_script_recipe
from tests.support.wait import wait_until_async

TIMED_OUT = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"
SIDE_EFFECTS = 20


async def test_kill_9_after_each_of_the_daemons_side_effects(lab, tmp_path):
    harnesses = [DaemonHarness(lab, tmp_path / str(number)) for number in range(SIDE_EFFECTS)]
    requests = [
        harness.create_submission(
            create_script_recipe(f"echo ran >> {harness.directory}/runs"), idempotency_key=str(harness.directory)
        )
        for harness in harnesses
    ]
    for harness, request in zip(harnesses, requests, strict=True):
        (harness.directory / "request.json").write_bytes(encode_json(request))
    files = [harness.directory / "request.json" for harness in harnesses]
    statuses = lab.run_command(sys.executable, Path(__file__).with_name("crashing_daemon.py"), *files).stdout.split()
    # It takes a dozen side effects to get a job into Slurm, and a few more to monitor it.
    assert statuses[:14] == ["-9"] * 14

    async def recover(harness, request):
        harness.timeouts = DaemonTimeouts(late_submission_s=1.0)
        async with harness.open():
            (view,) = (await harness.daemon.submit_jobs(request)).jobs
            await harness.wait_for_state(view.job, "succeeded")
            events = await harness.daemon.read_events(view.job)
            assert [event.seq for event in events] == list(range(1, len(events) + 1))
            assert [event.kind for event in events].count("allocated") == 1
            return len(harness.list_slurm_jobs(view.job)), (harness.directory / "runs").read_text()

    assert await asyncio.gather(*map(recover, harnesses, requests, strict=True)) == [(1, "ran\n")] * SIDE_EFFECTS


@pytest.mark.parametrize("damage", ["deleted", "garbage", "another machine"])
async def test_the_index_is_rebuilt_from_the_job_directories(harness, damage):
    wait, gate = harness.create_gate()
    done = await harness.wait_for_state(await harness.submit_job(create_script_recipe(), tags=("old",)), "succeeded")
    running = await harness.submit_job(create_script_recipe(wait))
    await harness.wait_for_state(running, "running")
    await harness.stop()
    gate.touch()
    if damage == "another machine":
        shutil.rmtree(harness.home)
    elif damage == "deleted":
        (harness.home / "index.sqlite").unlink()
    else:
        (harness.home / "index.sqlite").write_bytes(b"garbage" * 1000)

    await harness.start()
    if damage == "another machine":
        await harness.daemon.attach_cluster(str(harness.cluster), env=harness.env)
    (found,) = (await harness.daemon.list_jobs(tag="old")).jobs
    assert (found.job, found.attempts, found.account) == (done.job, done.attempts, done.account)
    await harness.wait_for_state(running, "succeeded")
    assert len(harness.list_slurm_jobs(running)) == 1


async def test_an_sbatch_that_times_out_after_succeeding_is_not_repeated(harness):
    harness.wrap_sbatch(f'$REAL "$@" >/dev/null; {TIMED_OUT}')
    job = await harness.submit_job(create_script_recipe())
    view = await harness.wait_for_state(job, "succeeded")
    assert [slurm_job.id for slurm_job in harness.list_slurm_jobs(job)] == [view.slurm_job_id]


async def test_an_sbatch_that_times_out_without_a_job_is_repeated(harness):
    await harness.restart(late_submission_s=1.0)
    harness.wrap_sbatch(
        f'[ -e {harness.directory}/once ] && exec $REAL "$@"; touch {harness.directory}/once; {TIMED_OUT}'
    )
    job = await harness.submit_job(create_script_recipe())
    assert len((await harness.wait_for_state(job, "succeeded")).attempts) == len(harness.list_slurm_jobs(job)) == 1


async def test_a_full_disk_stops_neither_monitoring_nor_cancelling(harness, monkeypatch):
    async def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    await harness.restart(stop_grace_s=0.0)
    job = await harness.submit_job(create_script_recipe("exec sleep 600"))
    await harness.wait_for_state(job, "running")
    with monkeypatch.context() as full:
        full.setattr(LocalHost, "write_file", no_room)
        full.setattr(LocalHost, "append_file", no_room)
        with pytest.raises(SlurmserveError, match="No space left"):
            await harness.submit_job(create_script_recipe())
        await harness.daemon.cancel_jobs([job])
        await harness.wait_for_state(job, "cancelled")
    await harness.stop()
    assert json.loads((harness.jobs_dir / job / "job.json").read_text())["state"] == "cancelled"


async def test_jobs_outlast_a_restart_of_slurms_controller_and_can_be_cancelled_meanwhile(isolated_harness):
    harness = isolated_harness
    await harness.restart(cancel_without_slurm_s=0.0)
    wait, gate = harness.create_gate()
    job = await harness.submit_job(create_script_recipe(f"touch {harness.directory}/started; {wait}"))
    pending = await harness.submit_job(create_script_recipe(sbatch_directives={"begin": "now+3600"}))
    await harness.wait_for_state(job, "running")
    await harness.wait_for_state(pending, "pending")
    await wait_until_async((harness.directory / "started").exists)
    harness.lab.stop_controller()

    await harness.daemon.cancel_jobs([pending])
    await harness.wait_for_state(pending, "cancelled")
    assert (await harness.daemon.get_stats()).slurm_query_failures
    assert (await harness.daemon.get_job(job)).state == "running"
    harness.lab.start_controller()
    gate.touch()
    await harness.wait_for_state(job, "succeeded")
    await wait_until_async(
        lambda: [slurm_job.state for slurm_job in harness.list_slurm_jobs(job, pending)] == ["COMPLETED", "CANCELLED"]
    )
