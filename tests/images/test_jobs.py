"""Whole jobs in containers, through the CLI, the daemon and Slurm."""

import fcntl
import json
import os
import shutil

import pytest

from tests.support.image_cache import ImageCacheHarness
from tests.support.images import (
    build_layer,
    build_plugstack,
    build_python_layer,
    build_shell_layer,
    get_python_path,
    get_site_packages,
    read_dynamo_libraries,
    write_squash_file,
)
from tests.support.jobs import ENDLESS_POINT, submit_recipe, write_recipe
from tests.support.lab import install_dynamo
from tests.support.wait import wait_until


@pytest.fixture
def container_lab(cache, make_lab, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{cache.keys['path'][-1]}")
    return make_lab(2, plugstack=build_plugstack(cache.cluster.runtime, tmp_path))


@pytest.fixture
def cluster(cache, container_lab, tmp_path):
    """The path of a profile for `container_lab` whose container `engine` runs Dynamo."""
    python = install_dynamo() / "python3"
    packages = str(get_python_path(python, "purelib"))
    metadata_files = {
        "etc/environment": "PATH=/usr/local/bin:/bin\nFLAVOUR=image\n",
        f"{get_site_packages(python)}/mounted.pth": "/site-packages\n",
        **read_dynamo_libraries(),
    }
    image = write_squash_file(
        tmp_path / "engine.sqsh", build_shell_layer(), build_python_layer(python), build_layer(metadata_files)
    )
    return cache.write_lab_profile(
        container_lab, containers={"engine": str(image)}, default_mounts={packages: "/site-packages:ro"}
    )


def list_container_directories(directory):
    return [*directory.glob("xdg_data_home/enroot/*"), *directory.glob("apptainer_tmpdir/slurmserve-*")]


def test_a_disaggregated_job_in_a_squash_image(cache, container_lab, cluster, tmp_path):
    lab = container_lab
    (tmp_path / "configs/fix.sh").write_text("echo $FLAVOUR $(ls /etc/debian_version) >> /logs/setup-runs; true")
    recipe = {
        "model": {"container": "engine", "stage_dir": str(tmp_path / "staged")},
        "roles": {"decode": {"nodes": "colocate"}},
        "setup_script": "fix.sh",
        "environment": {"FLAVOUR": "recipe"},
    }
    env = cache.runtime_env

    job = submit_recipe(lab, tmp_path, recipe, cluster=cluster, env=env)
    status = job.wait_for_end()

    assert status["state"] == "succeeded", status["cause"]
    assert [point["verdict"] for point in status["points"]] == ["valid"]
    assert (job.attempt_directory / "logs/setup-runs").read_text() == "recipe\n"
    assert list(tmp_path.glob("staged/*/tokenizer.json"))
    provenance = next(
        json.loads(path.read_text())["provenance"] for path in job.attempt_directory.rglob("results_*.json")
    )
    (listed,) = lab.run_json("images", "list", "--cluster", cluster)
    assert listed["digest"] in json.dumps(provenance)
    assert not [*tmp_path.glob("xdg_data_home/enroot/*"), *tmp_path.glob("apptainer_tmpdir/*")]

    broken = submit_recipe(
        lab, tmp_path, recipe, {"srun_options": {"container-workdir": "/nowhere"}}, cluster=cluster, env=env
    )
    cause = broken.wait_for_end()["cause"]
    assert cause["code"] == "container_start", cause


def test_two_bring_ups_share_one_container_that_is_removed_at_the_end(cache, container_lab, cluster, tmp_path):
    (tmp_path / "configs/setup.sh").write_text("echo ran >> /logs/setup-runs")
    recipe = {
        "model": {"container": "engine"},
        "roles": {"decode": {"nodes": "colocate"}},
        "setup_script": "setup.sh",
        "benchmark": {"concurrencies": [1, 2], "osl": 200, "random_range_ratio": 1.0},
    }
    job = submit_recipe(container_lab, tmp_path, recipe, cluster=cluster, env=cache.runtime_env)
    report = job.wait_for_traffic()
    (container,) = list_container_directories(tmp_path)
    first_started_at = job.get_step("decode-0")["started_at"]

    # A suspension during a point restarts the deployment.
    for action in ("suspend", "resume"):
        container_lab.run_command("scontrol", action, report["slurm_job_id"])
    job.wait_for_report(
        lambda report: any(
            step["name"] == "decode-0" and (step["started_at"] or 0) > first_started_at for step in report["steps"]
        )
    )

    assert list_container_directories(tmp_path) == [container]
    status = job.wait_for_end()
    assert (status["state"], status["account"]["bring_ups"]) == ("succeeded", 2), status["cause"]
    assert [path.read_text() for path in job.attempt_directory.rglob("setup-runs")] == ["ran\n"]
    assert not list_container_directories(tmp_path)


def test_a_cancelled_job_leaves_no_container(cache, container_lab, cluster, tmp_path):
    recipe = {"model": {"container": "engine"}, "roles": {"decode": {"nodes": "colocate"}}}
    job = submit_recipe(container_lab, tmp_path, recipe, ENDLESS_POINT, cluster=cluster, env=cache.runtime_env)
    job.wait_for_traffic()
    assert list_container_directories(tmp_path)

    container_lab.run_cli("cancel", job.id)

    assert job.wait_for_end()["state"] == "cancelled"
    assert not list_container_directories(tmp_path)


@pytest.mark.parametrize("cache", ["pyxis"], indirect=True)
def test_a_step_that_times_out_on_the_rootfs_lock_is_restarted(cache, container_lab, cluster, tmp_path):
    configs = tmp_path / "configs"
    (configs / "setup.sh").write_text("touch /configs/started; until [ -e /configs/gate ]; do sleep 0.1; done")
    recipe = {"model": {"container": "engine"}, "roles": {"decode": {"nodes": "colocate"}}, "setup_script": "setup.sh"}
    job = submit_recipe(container_lab, tmp_path, recipe, cluster=cluster, env=cache.runtime_env)
    wait_until((configs / "started").exists)
    (container,) = list_container_directories(tmp_path)

    with open(container / ".lock") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        (configs / "gate").touch()
        wait_until(lambda: any("rootfs lock" in event["message"] for event in job.read_events()))

    status = job.wait_for_end()
    assert (status["state"], status["account"]["bring_ups"]) == ("succeeded", 1), status["cause"]


@pytest.mark.slow
def test_sixteen_jobs_of_three_daemons_make_one_download_and_pin_it(tmp_path, make_lab, proxy):
    lab, cache = make_lab(3, rootless=True), ImageCacheHarness(tmp_path)
    recipe = {"model": {"container": proxy.shell}, "sbatch_directives": {"hold": ""}, "policy": {"reuse": False}}
    daemons = []
    for name in "abc":
        (tmp_path / name).mkdir()
        profile = shutil.move(cache.write_lab_profile(lab, jobs_dir=str(tmp_path / name / "jobs")), tmp_path / name)
        daemons.append((profile, {"SLURMSERVE_HOME": str(lab.home / name)}))

    def get_states():
        return [job["state"] for _, env in daemons for job in lab.run_json("status", env=env)]

    def prune_images():
        return [
            (image["result"], len(image["jobs"]))
            for image in lab.run_json("images", "prune", "--all", "--cluster", profile)
        ]

    proxy.transfer_enabled.clear()
    try:
        jobs = [
            lab.run_json(
                "submit", *(write_recipe(tmp_path, recipe) for _ in range(count)), "--cluster", profile, env=env
            )
            for (profile, env), count in zip(daemons, (6, 5, 5), strict=True)
        ]
        wait_until(proxy.stalled.is_set)
        proxy.transfer_enabled.set()
        wait_until(lambda: get_states() == ["pending"] * 16, timeout_s=200, interval_s=0.5)
        assert proxy.layers_sent == 1
        assert prune_images() == [("kept", 16)]

        for (_, env), daemon_jobs in zip(daemons, jobs, strict=True):
            lab.run_cli("cancel", *(job["job"] for job in daemon_jobs), env=env)
        wait_until(lambda: not cache.list_names("pins"))
        assert prune_images() == [("removed", 0)]
    finally:
        for _, env in daemons:
            lab.run_cli("daemon", "stop", env=env, check=False)
