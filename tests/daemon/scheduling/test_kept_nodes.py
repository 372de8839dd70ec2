"""Jobs with one image, model and node shape run in turn in one allocation, each with fresh processes."""

from pathlib import Path

import pytest

from orchestrator.daemon.lifecycle import job_runner
from tests.support.daemon_harness import create_script_recipe
from tests.support.wait import wait_until_async


def create_gated_recipe(harness, name, *, nodes=None, **keys):
    """Return a recipe that runs until its gate exists, and that gate. By default it takes the whole lab."""
    command, gate = harness.create_gate(name)
    return create_script_recipe(command, nodes=nodes or len(harness.lab.nodes), **keys), gate


async def submit_behind_running_job(harness, *recipes, **options):
    """Return the id and the gate of a job that holds every node, and the ids of the jobs that wait behind it."""
    recipe, gate = create_gated_recipe(harness, "first")
    first = await harness.submit_job(recipe)
    await harness.wait_for_state(first, "running")
    jobs = [await harness.submit_job(recipe, **options) for recipe in recipes]
    for job in jobs:
        await harness.wait_for_state(job, "pending")
    return first, gate, jobs


def create_quick_recipe(harness, script="true", **keys):
    return create_script_recipe(script, nodes=len(harness.lab.nodes), **keys)


async def test_pending_jobs_run_on_the_nodes_of_a_job_that_ends(harness):
    second_recipe, second_gate = create_gated_recipe(harness, "second")
    cancelled_recipe = create_quick_recipe(harness, "echo cancelled")
    first, gate, (second, cancelled, third) = await submit_behind_running_job(
        harness, second_recipe, cancelled_recipe, create_quick_recipe(harness, "echo $GREETING"), env={"GREETING": "hi"}
    )
    await harness.daemon.cancel_jobs([cancelled])
    await harness.wait_for_state(cancelled, "cancelled")
    gate.touch()

    await harness.wait_for_state(second, "running")
    await wait_until_async(lambda: harness.list_slurm_jobs(second)[0].state == "CANCELLED")
    second_gate.touch()
    views = [await harness.wait_for_state(job, "succeeded") for job in (first, second, third)]

    assert len({view.slurm_job_id for view in views}) == 1
    assert [[attempt.host_job for attempt in view.attempts] for view in views] == [[None], [first], [first]]
    assert [view.account.bring_ups for view in views] == [1, 1, 1]
    assert (await harness.daemon.read_log(third, "service-main.0")).text.startswith("hi")
    assert not list(harness.jobs_dir.glob(".standby/*"))
    assert not Path(harness.jobs_dir, cancelled, "attempts/1/claim.json").exists()


async def test_jobs_that_find_free_nodes_run_side_by_side(harness):
    gated = [create_gated_recipe(harness, name, nodes=1) for name in ("a", "b")]
    jobs = [await harness.submit_job(recipe) for recipe, _ in gated]

    views = [await harness.wait_for_state(job, "running") for job in jobs]

    assert len({view.slurm_job_id for view in views}) == 2


@pytest.mark.parametrize(
    ("keys", "options"),
    [({}, {"reuse": False}), ({"slurm": {"time_limit": "00:20:00"}}, {})],
    ids=["no-reuse", "other-request"],
)
async def test_a_job_with_another_request_gets_its_own_allocation(harness, keys, options):
    first, gate, (second,) = await submit_behind_running_job(harness, create_quick_recipe(harness, **keys), **options)
    gate.touch()

    views = [await harness.wait_for_state(job, "succeeded") for job in (first, second)]

    assert views[0].slurm_job_id != views[1].slurm_job_id


async def test_a_job_that_exceeds_the_remaining_time_keeps_its_own_slurm_job(harness, monkeypatch):
    monkeypatch.setattr(job_runner, "estimate_run_time_s", lambda *_: 1e6)
    _, gate, (second,) = await submit_behind_running_job(harness, create_quick_recipe(harness))
    pending_id = (await harness.daemon.get_job(second)).slurm_job_id
    gate.touch()

    [attempt] = (await harness.wait_for_state(second, "succeeded")).attempts

    assert (attempt.host_job, attempt.slurm_job_id) == (None, pending_id)


async def test_nodes_are_kept_while_no_daemon_runs_and_the_job_runs_once(harness):
    runs = harness.directory / "runs"
    first, gate, (second,) = await submit_behind_running_job(
        harness, create_quick_recipe(harness, f"echo $SLURM_JOB_ID >> {runs}")
    )
    await harness.stop()
    gate.touch()
    await wait_until_async(lambda: all(job.state == "COMPLETED" for job in harness.list_slurm_jobs(first, second)))
    await harness.start()

    view = await harness.wait_for_state(second, "succeeded")

    assert view.attempts[0].host_job == first
    assert set(runs.read_text().split()) == {harness.list_slurm_jobs(first)[0].id} == {view.slurm_job_id}


async def test_a_job_that_slurm_has_cancelled_or_holds_is_not_taken(harness):
    first, gate, jobs = await submit_behind_running_job(harness, *[create_quick_recipe(harness)] * 3)
    cancelled, held, _ = [(await harness.daemon.get_job(job)).slurm_job_id for job in jobs]
    await harness.stop()
    harness.lab.run_command("scancel", cancelled)
    harness.lab.run_command("scontrol", "hold", held)
    gate.touch()

    await wait_until_async(lambda: harness.list_slurm_jobs(first)[0].state == "COMPLETED")

    assert [Path(harness.jobs_dir, job, "attempts/1/claim.json").exists() for job in jobs] == [False, False, True]
    await harness.start()


async def test_an_allocation_with_a_quarantined_node_takes_no_job(harness):
    first, gate, (second,) = await submit_behind_running_job(harness, create_quick_recipe(harness))
    where = {"cluster": str(harness.cluster), "env": harness.env, "cwd": str(harness.directory)}
    await harness.daemon.quarantine_nodes(harness.lab.nodes[:1], reason="test", **where)
    gate.touch()

    await harness.wait_for_state(first, "succeeded")

    assert (await harness.daemon.get_job(second)).attempts[0].host_job is None


async def test_a_job_behind_a_limit_waits_for_the_nodes_until_it_can_start_elsewhere(harness):
    harness.set_cluster(limits={"max_jobs": 2})
    recipe, gate = create_gated_recipe(harness, "first", nodes=1)
    other_recipe, other_gate = create_gated_recipe(harness, "other", nodes=1, slurm={"time_limit": "00:20:00"})
    first, other = await harness.submit_job(recipe), await harness.submit_job(other_recipe)
    for job in (first, other):
        await harness.wait_for_state(job, "running")
    recalled_recipe, _ = create_gated_recipe(harness, "recalled", nodes=1)
    recalled = await harness.submit_job(recalled_recipe)
    assert (await harness.wait_for_state(recalled, "pending")).attempts[0].host_job == first

    other_gate.touch()
    assert [attempt.host_job for attempt in (await harness.wait_for_state(recalled, "running")).attempts] == [None]

    kept = await harness.submit_job(create_script_recipe())
    assert (await harness.wait_for_state(kept, "pending")).attempts[0].host_job == first
    gate.touch()
    await harness.wait_for_state(kept, "succeeded")
    assert not harness.list_slurm_jobs(kept)
