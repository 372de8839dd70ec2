"""A submission with a baseline runs its canary first, on real mockers."""

import pytest

from orchestrator.daemon.lifecycle.canary_gate import _list_final_invalid_points
from orchestrator.model.errors import NotFoundError, UsageError
from orchestrator.model.job import JobPoint
from tests.support.daemon_harness import create_serving_recipe, create_sweep
from tests.support.daemon_records import create_attempt, create_record


def create_canary_sweep(tokenizer_dir, speedup_ratio, **overrides):
    base = create_serving_recipe(tokenizer_dir, osl=16, concurrencies=[1, 2, 3, 4])
    base["engine"]["speedup_ratio"] = speedup_ratio
    return create_sweep(base, short={"name": "short"}, long={"name": "long", "benchmark": {"osl": 32}}, **overrides)


async def wait_for_verdict(harness, job):
    return await harness.wait_for_condition(job, lambda view: view.canary.verdict != "running")


async def test_a_regression_holds_the_other_points_until_a_retry(harness, tokenizer_dir):
    baseline = await harness.submit(create_canary_sweep(tokenizer_dir, 1))
    for job in baseline.jobs:
        await harness.wait_for_state(job.job, "succeeded")

    slow = await harness.submit(create_canary_sweep(tokenizer_dir, 0.1), baseline=baseline.sweep, max_regression=60)

    [(canary_job, points)] = slow.jobs[0].canary.points.items()
    [other_job] = {job.job for job in slow.jobs} - {canary_job}
    assert len(points) == 2
    held = await harness.wait_for_state(canary_job, "held")
    assert "changed by -" in held.reason and held.canary.verdict == "failed"
    assert held.canary.other_point_count == 6 and held.canary.other_gpu_s > 0
    assert held.points[0].point in points and held.done_point_count < 4
    assert not (await harness.wait_for_state(other_job, "held")).attempts

    options = {"baseline": baseline.sweep, "max_regression": 60}
    resumed = await harness.submit(create_canary_sweep(tokenizer_dir, 0.1), resume=True, **options)
    assert not resumed.jobs
    assert len((await harness.wait_for_state(canary_job, "held")).attempts) == 1
    assert not (await harness.wait_for_state(other_job, "held")).attempts

    await harness.daemon.retry_jobs([canary_job])
    released = await harness.wait_for_state(canary_job, "succeeded")
    assert (released.points[0].attempt, released.done_point_count) == (1, 4)

    with harness.occupy_all_nodes():
        directory = str(harness.jobs_dir / canary_job)
        fast = await harness.submit(create_canary_sweep(tokenizer_dir, 1), baseline=directory, max_regression=60)
        await harness.restart()
    views = [await harness.wait_for_state(job.job, "succeeded") for job in fast.jobs]
    assert [(view.canary.verdict, len(view.attempts), view.done_point_count) for view in views] == [
        ("passed", 1, 4)
    ] * 2

    broken = create_canary_sweep(tokenizer_dir, 1)
    broken["base"]["roles"]["agg"]["args"] = {"no-such-flag": 1}
    jobs = (await harness.submit(broken, waive=("unknown-flag",), **options)).jobs
    for job in jobs:
        await harness.wait_for_state(job.job, "failed" if job.job in job.canary.points else "held")

    with harness.occupy_all_nodes():
        cancelled = await harness.submit(create_canary_sweep(tokenizer_dir, 1), **options)
        for job in sorted(cancelled.jobs, key=lambda job: job.job in job.canary.points):
            await harness.daemon.cancel_jobs([job.job])
            await harness.wait_for_state(job.job, "cancelled")
        for job in cancelled.jobs:
            assert (await wait_for_verdict(harness, job.job)).canary.verdict == "failed"

    unrelated = create_serving_recipe(tokenizer_dir, concurrencies=[7])
    [job] = (await harness.submit(unrelated, baseline=baseline.sweep, max_regression=5)).jobs
    assert job.state == "held" and "the baseline has no valid result" in job.reason


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"baseline": "sw-missing", "max_regression": 5}, NotFoundError),
        ({"baseline": "no/such/directory", "max_regression": 5}, NotFoundError),
        ({"baseline": ".", "max_regression": 5}, UsageError),
        ({"baseline": "sw-missing"}, UsageError),
        ({"baseline": ".", "max_regression": float("nan")}, UsageError),
    ],
)
async def test_an_unusable_baseline_creates_no_job(harness, tokenizer_dir, options, error):
    with pytest.raises(error):
        await harness.submit(create_serving_recipe(tokenizer_dir), **options)

    assert not (await harness.daemon.list_jobs()).jobs


@pytest.mark.parametrize(
    ("invalid_attempt", "other_started_at", "is_final"), [(2, 21, True), (2, 1, False), (1, 21, False)]
)
def test_an_invalid_point_is_final_once_its_attempt_has_run_a_later_one(invalid_attempt, other_started_at, is_final):
    invalid = JobPoint(point="c1", verdict="invalid", started_at=10, ended_at=20, attempt=invalid_attempt)
    other = JobPoint(point="c2", verdict="valid", started_at=other_started_at, ended_at=other_started_at + 5, attempt=2)
    record = create_record(attempts=(create_attempt(2),), points=(invalid, other))

    assert _list_final_invalid_points(record) == [invalid] * is_final


async def test_a_search_is_judged_by_its_trials(harness, tokenizer_dir):
    def create_search(speedup_ratio):
        recipe = create_serving_recipe(tokenizer_dir, osl=16)
        recipe["engine"]["speedup_ratio"] = speedup_ratio
        return recipe | {"policy": {"search": {"min_tokens_per_user_s": 0.1, "max_concurrency": 4}}}

    baseline = await harness.submit_job(create_search(1))
    await harness.wait_for_state(baseline, "succeeded")

    job = await harness.submit_job(create_search(0.1), baseline=baseline, max_regression=60)

    canary = (await wait_for_verdict(harness, job)).canary
    assert canary.verdict == "failed" and "changed by -" in canary.findings[0]
