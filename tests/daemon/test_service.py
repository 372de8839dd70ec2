"""Submitting, monitoring and cancelling jobs on the lab, and rejections by Slurm or the daemon."""

import asyncio
import json
import os
import signal
import stat
from pathlib import Path

import pytest

from orchestrator.daemon.lifecycle import preparation
from orchestrator.model.errors import ConflictError, NotFoundError, UsageError
from tests.support.daemon_harness import create_script_recipe, create_sweep
from tests.support.wait import wait_until_async


async def test_a_job_runs_with_its_submitters_environment_and_not_that_of_an_outer_allocation(harness, monkeypatch):
    monkeypatch.setenv("OF_THE_DAEMON", "leaked")
    outer = {"SLURM_JOB_ID": "999999", "SLURM_NTASKS": "77", "SLURM_MEM_PER_NODE": "99999999", "MINE": "kept"}
    job = await harness.submit_job(create_script_recipe('echo "$MINE/$OF_THE_DAEMON/$SLURM_JOB_ID"'), env=outer)
    view = await harness.wait_for_state(job, "succeeded")

    assert f"kept//{view.slurm_job_id}\n" in (await harness.daemon.read_log(job, view.steps[0].name)).text
    directory = Path(view.directory)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (directory, directory / "environment.json")]
    assert modes == [0o700, 0o600]
    for ref in (job[:4], job.upper(), view.slurm_job_id):
        assert (await harness.daemon.get_job(ref)).job == job

    events = await harness.daemon.read_events(job)
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    states = [event.data["state"] for event in events if event.kind == "state"]
    assert states[:4] == ["queued", "preparing", "submitting", "pending"] and states[-1] == "succeeded"
    assert "allocated" in {event.kind for event in events}
    assert await harness.daemon.read_events(job, after=3) == events[3:]


async def test_cancel_works_queued_pending_and_running(harness):
    harness.set_cluster(limits={"max_jobs": 2})
    recipe = create_script_recipe("exec sleep 600")
    running = await harness.submit_job(recipe)
    await harness.wait_for_state(running, "running")
    pending = await harness.submit_job(create_script_recipe(sbatch_directives={"begin": "now+3600"}))
    view = await harness.wait_for_condition(pending, lambda view: "BeginTime" in view.reason)
    assert view.state == "pending" and view.expected_start_at > view.created_at + 3000
    queued = await harness.submit_job(recipe, reuse=False)
    await harness.wait_for_condition(queued, lambda view: "limit of 2 jobs" in view.reason)

    for job in (queued, pending, running):
        await harness.daemon.cancel_jobs([job])
        await harness.wait_for_state(job, "cancelled")
    await wait_until_async(lambda: all(slurm_job.has_ended for slurm_job in harness.list_slurm_jobs(running, pending)))
    assert not harness.list_slurm_jobs(queued)
    assert [view.state for view in await harness.daemon.cancel_jobs([running])] == ["cancelled"]


async def test_cancel_works_while_preparing(harness, monkeypatch):
    async def slow_import(*_, progress, **__):
        progress("importing the image")
        await asyncio.Event().wait()

    monkeypatch.setattr(preparation, "prepare_plan_artifacts", slow_import)
    job = await harness.submit_job(create_script_recipe())
    await harness.wait_for_condition(
        job, lambda view: (view.state, view.reason) == ("preparing", "importing the image")
    )
    await harness.daemon.cancel_jobs([job])
    await harness.wait_for_state(job, "cancelled")
    assert not harness.list_slurm_jobs(job)


async def test_cancel_works_while_sbatch_runs(harness):
    wait, gate = harness.create_gate()
    harness.wrap_sbatch(f'{wait}; exec $REAL "$@"')
    job = await harness.submit_job(create_script_recipe("exec sleep 600"))
    await harness.wait_for_state(job, "submitting")
    cancelling = asyncio.create_task(harness.daemon.cancel_jobs([job]))
    await wait_until_async(lambda: json.loads((harness.jobs_dir / job / "job.json").read_text())["stop"])
    gate.touch()
    await cancelling
    await harness.wait_for_state(job, "cancelled")
    await wait_until_async(lambda: [slurm_job.has_ended for slurm_job in harness.list_slurm_jobs(job)] == [True])


async def test_scancel_from_outside_is_a_cancel_and_no_failure(harness):
    job = await harness.submit_job(create_script_recipe("exec sleep 600"))
    harness.lab.run_command("scancel", (await harness.wait_for_state(job, "running")).slurm_job_id)
    view = await harness.wait_for_state(job, "cancelled")
    assert len(view.attempts) == 1 and "outside" in view.reason


async def test_a_refused_variant_holds_no_node_and_stops_no_other(harness):
    harness.set_cluster(limits={"max_nodes": 2})
    large = {"services": create_script_recipe(nodes=3)["services"]}
    recipe = create_sweep(create_script_recipe(), good={"name": "good"}, typo={"benchmrk": {}}, large=large)
    submitted = await harness.daemon.submit_jobs(harness.create_submission(recipe))
    errors = {refusal.variant: refusal.error for refusal in submitted.refused}
    assert "benchmark" in errors["override_typo"] and "limits.max_nodes is 2" in errors["override_large"]
    assert [job.variant for job in submitted.jobs] == ["override_good"]
    assert [path.name for path in harness.jobs_dir.iterdir() if path.is_dir()] == [submitted.jobs[0].job]


@pytest.mark.parametrize(
    ("keys", "code", "words"),
    [
        ({"slurm": {"partition": "nowhere"}}, "submit_refused", "partition"),
        ({"nodes": 5}, "never_starts", "too few nodes"),
    ],
)
async def test_what_slurm_refuses_or_can_never_start_fails_with_the_reason(harness, keys, code, words):
    job = await harness.submit_job(create_script_recipe(**keys), waive=("partition-nodes", "sbatch"))
    cause = (await harness.wait_for_state(job, "failed")).cause
    assert cause.code == code and words in cause.cause + cause.advice
    await wait_until_async(
        lambda: all(slurm_job.has_ended and not slurm_job.nodes for slurm_job in harness.list_slurm_jobs(job))
    )


async def test_a_supervisor_that_cannot_start_is_quoted(harness):
    harness.set_cluster(python="/no/such/python")
    cause = (await harness.wait_for_state(await harness.submit_job(create_script_recipe()), "failed")).cause
    assert cause.code == "supervisor_start" and "/no/such/python" in cause.text


async def start_supervisor(harness, **keys):
    job = await harness.submit_job(create_script_recipe("exec sleep 600", **keys))
    ending = f"orchestrator.supervisor {(await harness.wait_for_state(job, 'running')).attempts[0].directory}"
    (pid,) = [pid for pid, line in harness.lab.list_job_processes().items() if line.endswith(ending)]
    return job, pid


async def test_a_killed_supervisor_fails_the_job(harness):
    job, pid = await start_supervisor(harness)
    os.kill(pid, signal.SIGKILL)
    cause = (await harness.wait_for_state(job, "failed")).cause
    assert cause.code == "supervisor_lost" and "signal 9" in cause.cause


async def test_a_frozen_supervisor_loses_its_nodes(harness):
    job, pid = await start_supervisor(harness, policy={"max_attempts": 1})
    os.kill(pid, signal.SIGSTOP)
    await harness.restart(supervisor_silence_s=0.5, stop_grace_s=0.0)
    assert (await harness.wait_for_state(job, "failed")).cause.code == "supervisor_silent"
    await wait_until_async(lambda: [slurm_job.state for slurm_job in harness.list_slurm_jobs(job)] == ["CANCELLED"])


async def test_an_idempotency_key_deduplicates_a_repeated_submission(harness):
    recipe = create_sweep(create_script_recipe(), a={"name": "a"}, b={"name": "b"})
    with harness.occupy_all_nodes():
        first, second = await asyncio.gather(*(harness.submit(recipe, idempotency_key="ci-1") for _ in range(2)))
        assert [job.job for job in first.jobs] == [job.job for job in second.jobs]
        assert first.sweep == second.sweep and (await harness.daemon.list_jobs()).total == 2
        with pytest.raises(ConflictError, match="another request"):
            await harness.submit(create_script_recipe(), idempotency_key="ci-1")
        await harness.daemon.cancel_jobs([first.sweep])
    assert (await harness.daemon.get_sweep(first.sweep)).counts == {"cancelled": 2}


async def test_lists_are_paged_and_filtered(harness):
    harness.set_cluster(limits={"max_jobs": 1})
    later = create_script_recipe(sbatch_directives={"begin": "now+3600"})
    sweep = await harness.submit(
        create_sweep(later, **{f"v{n}": {"name": f"Arm{n}"} for n in range(5)}), tags=("nightly",)
    )
    alone = await harness.submit_job(later)
    await harness.daemon.cancel_jobs([alone])

    first = await harness.daemon.list_jobs(limit=4)
    second = await harness.daemon.list_jobs(limit=4, cursor=first.next_cursor)
    assert [job.job for job in first.jobs + second.jobs] == [alone, *(job.job for job in reversed(sweep.jobs))]
    assert (first.total, second.next_cursor) == (6, None)
    filters = [{"tag": "nightly"}, {"sweep": sweep.sweep[:6]}, {"states": ["cancelled"]}, {"search": "arm3"}]
    assert [(await harness.daemon.list_jobs(**one)).total for one in filters] == [5, 5, 1, 1]
    with pytest.raises(UsageError):
        await harness.daemon.list_jobs(cursor="x")
    with pytest.raises(NotFoundError):
        await harness.daemon.get_job("zz")


async def test_a_job_from_apply_has_its_slurm_id_and_log_at_once_and_is_never_retried(harness):
    recipe = create_script_recipe("echo 'OSError: [Errno 98] Address already in use'; exit 1")
    (view,) = (await harness.submit(recipe, outputs=str(harness.directory / "outputs"))).jobs
    assert (harness.directory / f"outputs/{view.slurm_job_id}/logs/sweep_{view.slurm_job_id}.log").exists()
    view = await harness.wait_for_state(view.job, "failed")
    assert view.cause.retry == "same-nodes" and len(harness.list_slurm_jobs(view.job)) == 1
    assert "Errno 98" in (await harness.daemon.read_log(view.job, view.steps[0].name)).text
    with pytest.raises(ConflictError):
        await harness.daemon.retry_jobs([view.job])
