"""Jobs with one deployment share a bring-up on the lab."""

import json
import time

import pytest
import yaml

from orchestrator.config.cluster_loader import load_cluster
from orchestrator.config.recipes import load_text
from orchestrator.daemon.lifecycle import job_runner
from orchestrator.daemon.queries.estimates import estimate_cost
from orchestrator.planner.planning import build_plan
from orchestrator.planner.request import PlanRequest
from tests.support.daemon_harness import create_serving_recipe, create_sweep


def create_isl_overrides(*isls):
    return {f"isl{isl}": {"benchmark": {"isl": isl}} for isl in isls}


def estimate_recipe(harness, recipe, **options):
    cluster = load_cluster(str(harness.cluster), cwd=harness.directory, env=harness.env)
    request = PlanRequest(env=harness.env, cwd=str(harness.directory))
    plans = [build_plan(variant, cluster, request) for variant in load_text(yaml.safe_dump(recipe), name="r.yaml")]
    return estimate_cost(plans, env=harness.env, home=harness.home, **options)


async def test_a_sweep_and_a_later_job_share_one_bring_up_and_resume_runs_only_the_rest(harness, tokenizer_dir):
    endless = {"benchmark": {"osl": 1000, "num_prompts_mult": 2000}}
    base = create_serving_recipe(tokenizer_dir)
    before = estimate_recipe(harness, create_sweep(base, **create_isl_overrides(16, 24)))
    assert (before.jobs, before.bring_ups, before.total_nodes, before.gpu_hours) == (2, 1, 1, None)
    caching = estimate_recipe(
        harness, create_sweep(base | {"engine": {"type": "mocker"}}, **create_isl_overrides(16, 24))
    )
    assert (caching.allocations, caching.bring_ups) == (1, 2)

    submitted = await harness.submit(
        create_sweep(base, **create_isl_overrides(16), endless=endless, **create_isl_overrides(24))
    )
    views = {job.variant.removeprefix("override_"): job.job for job in submitted.jobs}
    await harness.wait_for_condition(views["endless"], lambda view: view.current is not None)
    late = await harness.submit_job(create_serving_recipe(tokenizer_dir, isl=40))
    await harness.wait_for_state(late, "pending")
    await harness.daemon.cancel_jobs([views["endless"]])
    await harness.wait_for_state(views["endless"], "cancelled")

    done = [await harness.wait_for_state(job, "succeeded") for job in (views["isl16"], views["isl24"], late)]
    assert len(harness.list_slurm_jobs(*views.values(), late)) == len({view.slurm_job_id for view in done}) == 1
    assert [(view.points[0].isl, view.points[0].verdict) for view in done] == [(n, "valid") for n in (16, 24, 40)]
    assert (await harness.daemon.get_sweep(submitted.sweep)).account.bring_ups == 1, "the cancel cost none"
    attached = done[2]
    assert attached.attempts[0].reused and attached.account.saved_gpu_s > 0 and attached.account.bring_ups == 0
    assert attached.points[0].path.startswith(attached.directory)
    assert json.loads(await harness.daemon.read_result(late, attached.points[0].point))["completed"] == 2
    worker = next(step.name for step in attached.steps if step.role == "agg")
    assert (await harness.daemon.read_log(late, worker)).text

    after = estimate_recipe(harness, create_sweep(base, **create_isl_overrides(16, 24)))
    assert after.estimated_jobs == 2
    assert (
        0
        < after.gpu_hours
        < estimate_recipe(harness, create_sweep(base, **create_isl_overrides(16, 24)), reuse=False).gpu_hours
    )

    with harness.occupy_all_nodes():
        again = await harness.submit(create_sweep(base, **create_isl_overrides(16, 24, 48)), resume=True)
        assert {job.job for job in again.skipped} == {views["isl16"], views["isl24"]}
        assert [job.variant for job in again.jobs] == ["override_isl48"]
        assert len((await harness.daemon.get_sweep(again.sweep)).jobs) == 3
        await harness.daemon.cancel_jobs([again.sweep])

    began = time.time()
    nothing_new = await harness.submit(create_sweep(base, **create_isl_overrides(16, 24)), resume=True)
    newest = (await harness.daemon.list_sweeps()).sweeps[0]
    assert (newest.sweep, nothing_new.jobs) == (nothing_new.sweep, ())
    assert newest.created_at >= began


async def test_attached_jobs_keep_the_pending_allocation_when_the_owner_job_is_cancelled(harness, tokenizer_dir):
    with harness.occupy_all_nodes():
        submitted = await harness.submit(
            create_sweep(create_serving_recipe(tokenizer_dir), **create_isl_overrides(16, 24, 32))
        )
        owner, attached, leaver = (job.job for job in submitted.jobs)
        await harness.wait_for_state(leaver, "pending")
        await harness.daemon.cancel_jobs([owner, leaver])
        await harness.wait_for_state(owner, "cancelled")
        await harness.stop()
    await harness.start()
    view = await harness.wait_for_state(attached, "succeeded")
    assert [slurm_job.id for slurm_job in harness.list_slurm_jobs(owner, attached, leaver)] == [view.slurm_job_id]
    left = await harness.daemon.get_job(leaver)
    assert (left.state, left.attempts) == ("cancelled", ())


async def test_what_does_not_fit_the_time_limit_gets_a_new_allocation(harness, tokenizer_dir, monkeypatch):
    monkeypatch.setattr(job_runner, "estimate_run_time_s", lambda *_: 1e6)
    with harness.occupy_all_nodes():
        owner, attached = (
            await harness.submit(create_sweep(create_serving_recipe(tokenizer_dir), **create_isl_overrides(16, 24)))
        ).jobs
        await harness.wait_for_state(attached.job, "pending")
    declined, own = (await harness.wait_for_state(attached.job, "succeeded")).attempts
    assert (declined.outcome, declined.host_job, own.host_job) == ("declined", owner.job, None)
    assert (
        declined.slurm_job_id == (await harness.wait_for_state(owner.job, "succeeded")).slurm_job_id != own.slurm_job_id
    )


async def test_resume_from_another_login_takes_over_the_valid_points(harness, tokenizer_dir):
    recipe = create_serving_recipe(tokenizer_dir, concurrencies=[1, 2], osl=512, num_prompts_mult=8)
    first = await harness.submit_job(recipe)
    (kept,) = (await harness.wait_for_condition(first, lambda view: len(view.points) == 1)).points
    await harness.daemon.cancel_jobs([first])
    await harness.wait_for_state(first, "cancelled")

    view = await harness.wait_for_state(await harness.submit_job(recipe, resume=True, env={"CI_RUN": "2"}), "succeeded")
    assert [(point.attempt, point.verdict) for point in view.points] == [(0, "valid"), (1, "valid")]
    assert view.points[0].path == kept.path
    await harness.daemon.collect_garbage(older_than_s=time.time() - view.created_at, results=True)
    assert json.loads(await harness.daemon.read_result(view.job, kept.point))["max_concurrency"] == 1


async def test_a_change_of_the_clusters_variables_is_another_deployment(harness, tokenizer_dir):
    later = create_serving_recipe(tokenizer_dir) | {"sbatch_directives": {"begin": "now+3600"}}
    first = await harness.wait_for_state(await harness.submit_job(later), "pending")
    env = yaml.safe_load(harness.cluster.read_text())["env"]
    harness.set_cluster(env=env | {"NCCL_IB_HCA": "mlx5_1"})
    second = await harness.wait_for_state(await harness.submit_job(later), "pending")
    assert first.slurm_job_id != second.slurm_job_id


@pytest.mark.parametrize(
    ("second", "options"),
    [({}, {"reuse": False}), ({"engine": {"speedup_ratio": 20}}, {}), ({"policy": {"reuse": False}}, {})],
)
async def test_jobs_that_differ_or_opt_out_get_allocations_of_their_own(harness, tokenizer_dir, second, options):
    later = create_serving_recipe(tokenizer_dir) | {"sbatch_directives": {"begin": "now+3600"}}
    submitted = await harness.submit(create_sweep(later, a={"name": "a"}, b={"name": "b"} | second), **options)
    views = [await harness.wait_for_state(job.job, "pending") for job in submitted.jobs]
    assert views[0].slurm_job_id != views[1].slurm_job_id
