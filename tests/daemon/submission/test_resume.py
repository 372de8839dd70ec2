"""`--resume`, retries and reuse on the lab, after an input has changed."""

import json
import shutil
import sys
from pathlib import Path

from orchestrator.cli.views.jobs import format_job
from tests.support.daemon_harness import DaemonHarness, create_script_recipe, create_serving_recipe
from tests.support.image_cache import ImageCacheHarness
from tests.support.images import build_layer, build_shell_layer
from tests.support.registry import DockerRegistry


def write_dataset(path, output_length):
    rows = ({"prompt": f"question {index} " * 4, "max_tokens": output_length} for index in range(200))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def create_dataset_recipe(model, dataset, **benchmark):
    recipe = create_serving_recipe(model, dataset_name="custom", dataset_path=str(dataset), **benchmark)
    del recipe["benchmark"]["isl"], recipe["benchmark"]["osl"]
    return recipe


def get_output_lengths(view):
    return [point.metrics["total_output_tokens"] / point.metrics["completed"] for point in view.points]


async def test_a_script_job_is_resumed_until_its_script_or_a_variable_changes(harness):
    script = harness.directory / "run.sh"
    script.write_text(f"echo run >> {harness.directory}/runs; cp /dev/null {harness.directory}/created\n")
    recipe = create_script_recipe(f"sh {script}")
    first = await harness.wait_for_state(await harness.submit_job(recipe), "succeeded")
    assert not first.warnings

    login = {"SSH_CONNECTION": "a 1 b 22", "GITHUB_RUN_ID": "2", "SHLVL": "9"}
    assert [job.job for job in (await harness.submit(recipe, resume=True, env=login)).skipped] == [first.job]

    with harness.occupy_all_nodes():
        (job,) = (await harness.submit(recipe, resume=True, env={"WANDB_KEY": "planted-value"})).jobs
        assert job.warnings == (f"job {first.job} is not resumed: variable WANDB_KEY was added",)
        await harness.daemon.cancel_jobs([job.job])
        await harness.wait_for_state(job.job, "cancelled")
        script.write_text("true\n")
        (job,) = (await harness.submit(recipe, resume=True)).jobs
        assert f"{script} has changed" in job.warnings[0]


async def test_an_edit_that_is_reverted_while_the_job_runs_prevents_resuming(harness):
    (wait, gate), script = harness.create_gate(), harness.directory / "run.sh"
    script.write_text("true\n")
    recipe = create_script_recipe(f"sh {script}; touch {harness.directory}/started; {wait}")
    with harness.occupy_all_nodes():
        first = await harness.submit_job(recipe)
        await harness.wait_for_state(first, "pending")
        script.write_text("true another version\n")
    await harness.wait_for_condition(first, lambda view: view.state == "running")
    script.write_text("true\n")
    gate.touch()
    ended = await harness.wait_for_state(first, "succeeded")

    (job,) = (await harness.submit(recipe, resume=True)).jobs

    warning = f"{script} was rewritten while the job was pending or running"
    assert warning in job.warnings[0]
    assert warning in format_job(ended)


async def test_a_redirections_target_is_an_input_only_if_the_job_did_not_write_it(harness):
    dataset, summary = harness.directory / "rows.jsonl", harness.directory / "summary.txt"
    dataset.write_text("1")
    summary.write_text("old")
    recipe = create_script_recipe(f"[ -f {dataset} ] || echo 0 > {dataset}; echo new > {summary}")
    await harness.wait_for_state(await harness.submit_job(recipe), "succeeded")

    summary.write_text("another job's")
    assert not (await harness.submit(recipe, resume=True)).jobs

    dataset.write_text("2")
    (job,) = (await harness.submit(recipe, resume=True)).jobs
    assert f"{dataset} has changed" in job.warnings[0]


async def test_a_job_without_recorded_inputs_is_not_resumed(harness):
    first = await harness.wait_for_state(await harness.submit_job(create_script_recipe()), "succeeded")
    Path(first.directory, "inputs.json").unlink()

    (job,) = (await harness.submit(create_script_recipe(), resume=True)).jobs

    assert "inputs were not recorded" in job.warnings[0]


async def test_points_never_mix_two_datasets_and_a_deleted_result_is_measured_again(harness, tokenizer_dir):
    dataset = harness.directory / "set.jsonl"
    write_dataset(dataset, 6)
    recipe = create_dataset_recipe(tokenizer_dir, dataset, concurrencies=[1, 2])
    first = await harness.wait_for_state(await harness.submit_job(recipe), "succeeded")
    Path(first.points[1].path).unlink()

    # The new job inherits the first point, and the data set changes while it waits in Slurm's queue.
    with harness.occupy_all_nodes():
        second = await harness.wait_for_state(await harness.submit_job(recipe, resume=True), "pending")
        assert [point.path for point in second.points] == [first.points[0].path]
        assert "missing or truncated" in second.warnings[0]
        write_dataset(dataset, 9)

    second = await harness.wait_for_state(second.job, "succeeded")
    assert get_output_lengths(second) == [9, 9]
    assert [job.job for job in (await harness.submit(recipe, resume=True)).skipped] == [second.job]


async def test_a_retry_drops_the_points_of_another_model(harness, tokenizer_dir):
    model = shutil.copytree(tokenizer_dir, harness.directory / "model")
    recipe = create_serving_recipe(model, concurrencies=[1, 2], osl=512, num_prompts_mult=8)
    job = await harness.submit_job(recipe)
    await harness.wait_for_condition(job, lambda view: len(view.points) == 1)
    await harness.daemon.cancel_jobs([job])
    await harness.wait_for_state(job, "cancelled")
    with (model / "config.json").open("a") as config:
        config.write("\n")

    with harness.occupy_all_nodes():
        await harness.daemon.retry_jobs([job])
        view = await harness.wait_for_state(job, "pending")

    assert view.points == ()
    assert f"{model} has changed (last written: config.json)" in view.warnings[-1]


async def test_edited_code_gets_a_new_bring_up_and_generated_files_do_not(harness, tokenizer_dir):
    code = harness.directory / "code"
    (code / "__pycache__").mkdir(parents=True)
    (code / "kernel.py").write_text("size = 1")
    recipe = create_serving_recipe(tokenizer_dir) | {"sbatch_directives": {"begin": "now+3600"}}

    async def submit():
        return await harness.wait_for_state(await harness.submit_job(recipe, env={"PYTHONPATH": str(code)}), "pending")

    first = await submit()
    (code / "__pycache__/kernel.pyc").write_text("compiled")
    assert (await submit()).slurm_job_id == first.slurm_job_id

    (code / "kernel.py").write_text("size = 2")
    edited = await submit()
    assert edited.slurm_job_id != first.slurm_job_id
    assert f"{code} has changed (last written: kernel.py)" in edited.warnings[-1]
    assert (await submit()).slurm_job_id == edited.slurm_job_id


async def test_a_moved_tag_or_an_edited_mount_is_measured_again_and_a_written_mount_is_not(lab, tmp_path):
    for name in ("registry", "mount/logs"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "mount/engine.py").write_text("size = 1")
    cache, registry = ImageCacheHarness(tmp_path), DockerRegistry(tmp_path / "registry")
    recipe = create_script_recipe("echo 1 >> /work/count; cp /work/count /work/logs/copy")
    recipe |= {"extra_mount": [f"{tmp_path}/mount:/work"]}
    recipe["model"]["container"] = f"{registry.address}/test/shell:1"
    async with DaemonHarness(lab, tmp_path).open() as harness:
        harness.cluster = cache.write_lab_profile(lab, jobs_dir=str(harness.jobs_dir), import_on="login")
        harness.env |= cache.runtime_env

        async def get_resume_warning():
            (job,) = (await harness.submit(recipe, resume=True)).jobs
            await harness.daemon.cancel_jobs([job.job])
            await harness.wait_for_state(job.job, "cancelled")
            return job.warnings[-1]

        try:
            registry.push_image("test/shell:1", [build_shell_layer()])
            first = await harness.wait_for_state(await harness.submit_job(recipe), "succeeded")
            assert (tmp_path / "mount/logs/copy").read_text() == "1\n"
            assert [job.job for job in (await harness.submit(recipe, resume=True)).skipped] == [first.job]
            with harness.occupy_all_nodes():
                (tmp_path / "mount/engine.py").write_text("size = 2")
                assert "mount has changed (last written: engine.py)" in await get_resume_warning()
                (tmp_path / "mount/engine.py").write_text("size = 1")
                registry.push_image("test/shell:1", [build_shell_layer(), build_layer({"etc/version": "2"})])
                assert "is not resumed: image " in await get_resume_warning()
        finally:
            registry.close()


async def test_over_ssh_the_files_are_compared_on_the_login_node(lab, sshd, tmp_path):
    script = tmp_path / "run.sh"
    script.write_text("true\n")
    recipe = create_script_recipe(f"sh {script}")
    async with DaemonHarness(lab, tmp_path, ssh="login", login_python=sys.executable).open() as harness:
        first = await harness.wait_for_state(await harness.submit_job(recipe), "succeeded")
        assert [job.job for job in (await harness.submit(recipe, resume=True)).skipped] == [first.job]

        script.write_text("true again\n")

        (job,) = (await harness.submit(recipe, resume=True)).jobs
        assert f"{script} has changed" in job.warnings[-1]
