"""Jobs that share an allocation: how one job's failure affects the others, and when a deployment is reused."""

import json
import re
from pathlib import Path

import pytest

from tests.support import light_dynamo
from tests.support.daemon_harness import DaemonHarness, create_serving_recipe, create_sweep
from tests.support.jobs import merge_layers, write_cluster_with_programs
from tests.support.wait import wait_until_async


@pytest.fixture
async def harness(lab, tmp_path):
    async with DaemonHarness(lab, tmp_path).open() as harness:
        light = light_dynamo.install(tmp_path / "light")
        harness.cluster = write_cluster_with_programs(lab, tmp_path, light, jobs_dir=str(harness.jobs_dir))
        yield harness


async def submit_together(harness, recipe):
    """Submit so that all jobs are offered to the first one's allocation before it starts."""
    with harness.occupy_all_nodes():
        jobs = [job.job for job in (await harness.submit(recipe, waive=("model-files", "attention-heads"))).jobs]
        for job in jobs:
            await harness.wait_for_state(job, "pending")
    return jobs


def read_event_messages(view, kind):
    lines = Path(view.attempts[0].directory, "events.jsonl").read_text().splitlines()
    return [event["message"] for event in map(json.loads, lines) if event["kind"] == kind]


async def test_a_hung_and_a_failed_job_do_not_affect_the_other_jobs(harness, tokenizer_dir):
    faults = {"frontend": {"env": {"LIGHT_FAULTY_OSL": "stall:11,die:12"}}, "policy": {"stall_s": 3}}
    base = merge_layers(create_serving_recipe(tokenizer_dir, random_range_ratio=1), faults)
    lengths = {"a": 11, "b": 8, "c": 12, "d": 9}
    jobs = await submit_together(
        harness, create_sweep(base, **{k: {"benchmark": {"osl": n}} for k, n in lengths.items()})
    )

    final_states = ("failed", "succeeded", "failed", "succeeded")
    views = [await harness.wait_for_state(job, state) for job, state in zip(jobs, final_states, strict=True)]

    assert [view.cause and view.cause.code for view in views] == ["stalled", None, "step_exited", None]
    assert [view.attempts[0].reused for view in views] == [False, False, True, False]
    assert len(harness.list_slurm_jobs(*jobs)) == 1


async def test_a_prompt_generation_error_keeps_the_deployment_for_the_next_job(harness, tokenizer_dir):
    (rows := harness.directory / "rows.jsonl").write_text('{"max_tokens": 2}')
    gate = harness.directory / "loaded"
    base = merge_layers(create_serving_recipe(tokenizer_dir), {"environment": {"LIGHT_LOAD_UNTIL": str(gate)}})
    faulty = {"benchmark": {"dataset_name": "custom", "dataset_path": str(rows), "concurrencies": [1, 2, 4]}}
    jobs = await submit_together(harness, create_sweep(base, a=faulty, b={"name": "b"}, c=faulty, d={"name": "d"}))
    await harness.wait_for_state(jobs[0], "failed")
    gate.touch()

    final_states = ("failed", "succeeded", "failed", "succeeded")
    views = [await harness.wait_for_state(job, state) for job, state in zip(jobs, final_states, strict=True)]

    for view in views[::2]:
        assert view.cause.cause.endswith("rows.jsonl:1: has no prompt")
        assert view.cause.advice.startswith("Each line is")
        assert "Traceback" not in Path(view.attempts[0].directory, "logs/benchmark.out").read_text()
    assert [len(read_event_messages(view, "teardown")) for view in views] == [0, 0, 0, 1]
    assert sum(view.account.bring_ups for view in views) == len(harness.list_slurm_jobs(*jobs)) == 1


async def test_a_client_that_fails_in_the_bring_up_leaves_the_allocation_to_the_next(harness, tokenizer_dir):
    gate = harness.directory / "loaded"
    base = merge_layers(create_serving_recipe(tokenizer_dir), {"environment": {"LIGHT_LOAD_UNTIL": str(gate)}})
    # The stand-in for Dynamo would run the chat encoding step as a worker.
    python = harness.directory / "light/python3"
    python.write_text(python.read_text().replace("\n", '\n[ "$1" = -c ] && exit 1\n', 1))
    faulty = {"benchmark": {"custom_tokenizer": "absent.Tokenizer", "use_chat_template": True}}
    first, second = await submit_together(harness, create_sweep(base, a=faulty, b={"name": "b"}))

    assert (await harness.wait_for_state(first, "failed")).cause.step == "chat-encoding"
    gate.touch()
    await harness.wait_for_state(second, "succeeded")

    assert len(harness.list_slurm_jobs(first, second)) == 1


async def test_a_cancel_in_the_bring_up_leaves_it_to_the_next_job(harness, tokenizer_dir):
    gate = harness.directory / "loaded"
    base = merge_layers(create_serving_recipe(tokenizer_dir), {"environment": {"LIGHT_LOAD_UNTIL": str(gate)}})
    jobs = await submit_together(harness, create_sweep(base, a={"name": "a"}, b={"benchmark": {"isl": 48}}))
    await harness.wait_for_condition(jobs[0], lambda view: any(s.role == "agg" and s.started_at for s in view.steps))

    await harness.daemon.cancel_jobs(jobs[:1])
    await harness.wait_for_state(jobs[1], "starting")
    gate.touch()

    first, second = (
        await harness.wait_for_state(jobs[0], "cancelled"),
        await harness.wait_for_state(jobs[1], "succeeded"),
    )
    assert [(point.isl, point.verdict) for point in second.points] == [(48, "valid")]
    assert second.points[0].path.startswith(second.directory)
    assert not read_event_messages(first, "teardown") + read_event_messages(second, "restart")
    assert not [line for line in read_event_messages(second, "step_started") if line.startswith(("etcd", "agg"))]
    assert (first.account.bring_ups, second.account.bring_ups) == (0, 1)


async def test_waiting_jobs_get_their_prompts_while_the_engines_load(harness, tokenizer_dir, tmp_path):
    cache = tmp_path / "cache"
    harness.cluster = write_cluster_with_programs(
        harness.lab, tmp_path, tmp_path / "light", jobs_dir=str(harness.jobs_dir), cache_dir=str(cache)
    )
    base = merge_layers(
        create_serving_recipe(tokenizer_dir, num_warmup_mult=0), {"environment": {"LIGHT_LOAD_UNTIL": "never"}}
    )
    jobs = await submit_together(
        harness, create_sweep(base, **{f"i{n}": {"benchmark": {"isl": n}} for n in (32, 48, 64)})
    )

    await wait_until_async(lambda: len(list(cache.glob("prompts/*.script"))) == 3)

    assert [(await harness.daemon.get_job(job)).state for job in jobs[1:]] == ["pending"] * 2


@pytest.mark.parametrize(
    ("env", "refusal"),
    [
        ({"LIGHT_CACHE": "1"}, None),
        ({"LIGHT_CACHE": "1", "LIGHT_KEEPS_CACHE": "4,5,6,7"}, "a prompt was still cached after the flush"),
        ({"LIGHT_CACHE": "1", "LIGHT_FATAL_WORDS": "128"}, r"agg-\d on \w+ exited with status 3"),
        ({}, "it reports no cache hits, so a flush cannot be verified"),
    ],
)
async def test_a_deployment_is_reused_only_when_every_workers_flush_is_verified(harness, tokenizer_dir, env, refusal):
    engine = {"type": "vllm", "speedup_ratio": None, "enable_prefix_caching": None, "set_visible_devices": True}
    vllm = {
        "engine": engine,
        "roles": {"agg": {"workers": 2, "gpus": 4, "args": {"tensor-parallel-size": 4}}},
        "environment": env,
    }
    base = merge_layers(create_serving_recipe(tokenizer_dir), vllm)
    _, attached_job = await submit_together(harness, create_sweep(base, a={"name": "a"}, b={"name": "b"}))

    view = await harness.wait_for_state(attached_job, "succeeded")

    assert view.attempts[0].reused == (refusal is None)
    expected = f"Restarting the deployment for this job: {refusal}" if refusal else ""
    assert re.fullmatch(expected, "\n".join(read_event_messages(view, "restart")))
