"""Retries, quarantine and held sweep members on the lab."""

import json
from itertools import pairwise

import pytest

from orchestrator.images import pins
from orchestrator.model.errors import UsageError
from tests.support.daemon_harness import DaemonHarness, create_script_recipe, create_serving_recipe, create_sweep
from tests.support.wait import wait_until_async

NVLINK = "echo 'RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution'; exit 1"


def run_on_first_attempt(harness, script):
    return f"[ -e {harness.directory}/once ] && exit 0; touch {harness.directory}/once; {script}"


async def test_a_bad_node_is_quarantined_and_the_job_runs_elsewhere(harness):
    job = await harness.submit_job(create_script_recipe(run_on_first_attempt(harness, NVLINK)))
    first, second = (await harness.wait_for_state(job, "succeeded")).attempts
    assert first.cause.retry == "other-nodes" and first.nodes != second.nodes
    assert "NVLink" in (await harness.daemon.read_log(job, first.cause.step, attempt=1)).text

    await harness.stop()
    await harness.start()
    (entry,) = await harness.daemon.list_quarantined_nodes()
    assert (entry.node, entry.job) == (*first.nodes, job) and "NVLink" in entry.reason
    later = await harness.wait_for_state(await harness.submit_job(create_script_recipe(nodes=3)), "succeeded")
    assert entry.node not in later.attempts[0].nodes

    too_large = await harness.submit_job(create_script_recipe(nodes=4))
    assert entry.node in (await harness.wait_for_state(too_large, "held")).reason
    assert await harness.daemon.clear_nodes([entry.node]) == [entry]
    await harness.daemon.retry_jobs([too_large])
    await harness.wait_for_state(too_large, "succeeded")


async def test_an_error_that_recurs_on_other_nodes_stops_the_retries_and_clears_the_quarantine(harness):
    view = await harness.wait_for_state(await harness.submit_job(create_script_recipe(NVLINK)), "failed")
    assert len(view.attempts) == 2 and "different nodes" in view.reason
    assert await harness.daemon.list_quarantined_nodes() == []


async def test_a_manual_quarantine_requires_existing_nodes_and_expires(harness):
    where = {"cluster": str(harness.cluster), "env": harness.env, "reason": "fan"}
    with pytest.raises(UsageError, match="n99"):
        await harness.daemon.quarantine_nodes(["n99"], **where)
    await harness.daemon.quarantine_nodes(["n[01-02]"], **where)
    await harness.daemon.quarantine_nodes(["n01"], for_s=0, **where)
    assert [entry.node for entry in await harness.daemon.list_quarantined_nodes()] == ["n02"]


async def test_a_pending_job_excludes_a_newly_quarantined_node(harness):
    with harness.occupy_all_nodes():
        job = await harness.submit_job(create_script_recipe(nodes=3))
        view = await harness.wait_for_condition(job, lambda view: view.state == "pending")
        await harness.daemon.quarantine_nodes(["n01"], cluster=str(harness.cluster), env=harness.env, reason="fan")
        await wait_until_async(
            lambda: "ExcNodeList=n01" in harness.lab.run_command("scontrol", "show", "job", view.slurm_job_id).stdout
        )
    assert (await harness.wait_for_state(job, "succeeded")).attempts[0].nodes == ("n02", "n03", "n04")


async def test_after_a_node_failure_only_the_unfinished_points_run(isolated_harness, tokenizer_dir):
    harness = isolated_harness
    job = await harness.submit_job(
        create_serving_recipe(tokenizer_dir, concurrencies=[1, 2], osl=512, num_prompts_mult=8)
    )
    view = await harness.wait_for_condition(job, lambda view: len(view.points) == 1)
    (node,) = view.attempts[0].nodes
    harness.lab.mark_down(node)

    after = await harness.wait_for_state(job, "succeeded")
    assert [attempt.cause and attempt.cause.code for attempt in after.attempts] == ["node_failure", None]
    assert [(point.attempt, point.verdict) for point in after.points] == [(1, "valid"), (2, "valid")]
    assert after.points[0] == view.points[0]
    assert [entry.node for entry in await harness.daemon.list_quarantined_nodes()] == [node]
    assert len(harness.list_slurm_jobs(job)) == 2


async def test_a_failed_bring_up_holds_the_jobs_that_waited_to_share_it(harness, tokenizer_dir):
    base = create_serving_recipe(tokenizer_dir)
    base["roles"]["agg"]["args"] = {"no-such-flag": True}
    with harness.occupy_all_nodes():
        submitted = await harness.submit(create_sweep(base, a={"name": "a"}, b={"name": "b"}), waive=("unknown-flag",))
        owner, attached = (job.job for job in submitted.jobs)
        await harness.wait_for_state(attached, "pending")
    assert "no-such-flag" in (await harness.wait_for_state(owner, "failed")).cause.text
    assert (await harness.wait_for_state(attached, "held")).attempts == ()
    assert len(harness.list_slurm_jobs(owner, attached)) == 1


@pytest.mark.parametrize("grace_s", [0, 300])
async def test_a_preempted_job_runs_again_and_no_node_is_blamed(make_lab, tmp_path, grace_s):
    """With a grace time, Slurm sends TERM to the steps alone, and still reports the job as RUNNING."""
    urgent = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nPartitionName=urgent Nodes=ALL PriorityTier=9"
    async with DaemonHarness(make_lab(1, extra_conf=urgent), tmp_path).open() as harness:
        default_partition = next(p.name for p in await harness.lab.slurm.list_partitions() if p.is_default)
        harness.lab.run_command("scontrol", "update", f"PartitionName={default_partition}", f"GraceTime={grace_s}")
        job = await harness.submit_job(create_script_recipe(run_on_first_attempt(harness, "exec sleep 600")))
        await wait_until_async((tmp_path / "once").exists)
        harness.lab.run_command("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")
        first, _ = (await harness.wait_for_state(job, "succeeded")).attempts
        assert (first.cause.code, await harness.daemon.list_quarantined_nodes()) == ("preempted", [])


async def test_held_sweep_members_are_removed_from_slurms_queue(harness):
    wait, gate = harness.create_gate()
    error = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
    later = {"sbatch_directives": {"begin": "now+3600"}}
    recipe = create_sweep(create_script_recipe(f"{wait}; echo '{error}'; exit 1"), now={"name": "now"}, later=later)
    jobs = {job.variant: job.job for job in (await harness.submit(recipe)).jobs}
    await harness.wait_for_state(jobs["override_later"], "pending")
    gate.touch()
    assert "same image" in (await harness.wait_for_state(jobs["override_later"], "held")).reason
    assert [slurm_job.state for slurm_job in harness.list_slurm_jobs(jobs["override_later"])] == ["CANCELLED"]


async def test_sweep_members_that_would_repeat_a_failure_are_held_until_retry(harness):
    harness.set_cluster(limits={"max_jobs": 1})
    fixed = harness.directory / "fixed"
    error = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
    recipe = create_script_recipe(f"[ -e {fixed} ] && exit 0; echo '{error}'; exit 1")
    submitted = await harness.submit(create_sweep(recipe, **{name: {"name": name} for name in "abc"}))
    first, *siblings = jobs = [job.job for job in submitted.jobs]

    assert len((await harness.wait_for_state(first, "failed")).attempts) == 1
    for job in siblings:
        assert first in (await harness.wait_for_state(job, "held")).reason
    assert not harness.list_slurm_jobs(*siblings)
    assert (await harness.daemon.get_sweep(submitted.sweep)).state == "held"

    fixed.touch()
    await harness.daemon.retry_jobs([submitted.sweep])
    for job in jobs:
        await harness.wait_for_state(job, "succeeded")
    assert (await harness.daemon.get_sweep(submitted.sweep)).state == "succeeded"


async def test_priorities_order_the_queue_and_the_limit_is_never_passed(harness):
    harness.set_cluster(limits={"max_jobs": 1})
    wait, gate = harness.create_gate()
    first = await harness.submit_job(create_script_recipe(wait))
    await harness.wait_for_state(first, "running")
    low, high = (
        await harness.submit_job(create_script_recipe()),
        await harness.submit_job(create_script_recipe(), priority=5),
    )
    # The allocation takes whichever job is offered when `first` ends.
    await harness.wait_for_state(high, "pending")
    gate.touch()
    views = [await harness.wait_for_state(job, "succeeded") for job in (first, high, low)]
    assert views == sorted(views, key=lambda view: view.attempts[0].started_at)
    allocations = sorted(harness.list_slurm_jobs(first, high, low), key=lambda slurm_job: int(slurm_job.id))
    assert all(earlier.has_ended and earlier.ended_at <= later.started_at for earlier, later in pairwise(allocations))


async def test_a_qos_submit_limit_means_wait(harness):
    await harness.restart(submit_limit_pause_s=0.2)
    room = harness.directory / "room"
    harness.wrap_sbatch(
        f'[ -e {room} ] && exec $REAL "$@"; echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1'
    )
    job = await harness.submit_job(create_script_recipe())
    await harness.wait_for_condition(job, lambda view: view.state == "queued" and "QOSMaxSubmitJob" in view.reason)
    room.touch()
    assert [attempt.number for attempt in (await harness.wait_for_state(job, "succeeded")).attempts] == [1]
    await wait_until_async(lambda: len(harness.list_slurm_jobs(job)) == 1)


async def test_a_retry_pins_its_images_again_and_drops_points_of_unknown_inputs(harness, monkeypatch):
    pinned = set()

    async def pin(job, *_, **__):
        pinned.add(job)

    async def unpin(job, *_, **__):
        pinned.discard(job)

    monkeypatch.setattr(pins, "pin_images", pin)
    monkeypatch.setattr(pins, "unpin_images", unpin)
    job = await harness.submit_job(create_script_recipe(run_on_first_attempt(harness, "exit 1")))
    assert pinned == {job}
    await harness.wait_for_state(job, "failed")
    await wait_until_async(lambda: not pinned)
    await harness.stop()
    file = harness.jobs_dir / job / "job.json"
    measured_before = {"points": [{"point": "c1", "verdict": "valid"}]}
    # Without it, nothing shows that the point was measured with the present inputs.
    file.with_name("inputs.json").unlink()
    file.write_text(json.dumps(json.loads(file.read_text()) | measured_before))
    (harness.home / "index.sqlite").unlink()

    await harness.start()
    with harness.occupy_all_nodes():
        assert len((await harness.daemon.retry_jobs([job]))[0].points) == 1
        await wait_until_async(lambda: pinned == {job})
    assert (await harness.wait_for_state(job, "succeeded")).points == ()
    assert "points_dropped" in [event.kind for event in await harness.daemon.read_events(job)]
