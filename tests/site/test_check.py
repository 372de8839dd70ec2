"""`cluster check` on sites that each have something wrong."""

import json
import os
import platform
import subprocess

import pytest

from tests.support import images


def run_cluster_check(lab, directory, *options, **keys):
    completed = lab.run_cli(
        "cluster", "check", "--cluster", lab.write_cluster_file(directory, **keys), "--json", *options, check=False
    )
    results = [json.loads(line) for line in completed.stdout.splitlines()]
    assert completed.returncode == any(result["status"] == "failed" for result in results), completed.stderr
    return {result["check"]: result for result in sorted(results, key=lambda result: result["status"] != "ok")}


def make_node_local(lab, node, directory):
    """Hide the shared `directory` on `node` under a tmpfs."""
    directory.mkdir(exist_ok=True)
    subprocess.run(lab.build_node_command(node, "mount", "-t", "tmpfs", "local", str(directory)), check=True)


def test_each_fault_is_named_with_its_node_and_remedy(make_lab, tmp_path):
    lab = make_lab(2, rootless=False)
    make_node_local(lab, "n02", tmp_path / "cache")
    old = tmp_path / "nats-server"
    old.write_text("#!/bin/sh\necho nats-server: v2.9.10\n")
    old.chmod(0o755)
    other = {"x86_64": "aarch64", "aarch64": "x86_64"}[platform.machine()]
    keys = {"cache_dir": "cache", "path": [str(tmp_path)], "architecture": other, "runtime": "pyxis"}

    results = run_cluster_check(lab, tmp_path, "--dynamo", "0.8.1", **keys)

    failed = {name for name, result in results.items() if result["status"] == "failed"}
    assert failed - {"enroot"} == {"cache_dir", "nats-server", "python", "pyxis"}
    assert all(results[name]["remedy"] for name in failed)
    assert results["cache_dir"]["nodes"] == ["n02"]
    assert results["nats-server"]["detail"] == "2.9.10, and Dynamo 0.8.1 needs 2.10"
    assert (results["locks"]["status"], results["container"]["status"]) == ("ok", "unchecked")


def test_locks_that_stop_at_the_node_are_a_warning(make_lab, tmp_path):
    lab = make_lab(2, rootless=False)
    for name in ("images", "empty"):
        (tmp_path / name).mkdir()
    # An overlay shows the same files under other inodes, so its locks are its own, as with NFS's local_lock.
    layers = f"lowerdir={tmp_path}/images:{tmp_path}/empty"
    subprocess.run(
        lab.build_node_command("n02", "mount", "-t", "overlay", "-o", layers, "x", str(tmp_path / "images")), check=True
    )

    results = run_cluster_check(lab, tmp_path, images_dir="images")

    assert results["locks"]["status"] == "warning"
    assert "read-only" in results["images_dir"]["detail"]


def test_a_jobs_directory_that_the_nodes_lack(make_lab, tmp_path):
    lab = make_lab(1, rootless=False)
    make_node_local(lab, "n01", tmp_path / "jobs")

    results = run_cluster_check(lab, tmp_path, jobs_dir="jobs")

    assert "could write nothing" in results["job"]["detail"] and results["nodes"]["status"] == "unchecked"
    assert list((tmp_path / "jobs").iterdir()) == []


def test_a_python_that_cannot_run_on_the_nodes(lab, tmp_path):
    result = run_cluster_check(lab, tmp_path, python="/not/staged/python")["python"]

    assert "/not/staged/python" in result["detail"] and "cluster setup" in result["remedy"]


def test_a_refused_job_and_a_wrong_partition(lab, tmp_path):
    assert "gpus_per_node" in run_cluster_check(lab, tmp_path, gpus_per_node=9)["job"]["remedy"]
    assert "one of lab" in run_cluster_check(lab, tmp_path, default_partition="gone")["slurm"]["remedy"]


def test_a_job_that_does_not_start_in_time_is_cancelled(lab, tmp_path):
    results = run_cluster_check(lab, tmp_path, "--wait-minutes", "0", import_sbatch={"begin": "now+3600"})

    assert "--wait-minutes" in results["job"]["remedy"]
    assert lab.list_slurm_jobs()[-1].state == "CANCELLED"


@pytest.mark.parametrize("runtime", images.RUNTIMES)
def test_a_container_is_started_from_the_named_image(make_lab, tmp_path, monkeypatch, runtime):
    tools = str(images.find_runtime_bin(runtime))
    for name, value in images.create_private_env(tmp_path).items():
        if name not in ("HOME", "XDG_CACHE_HOME"):  # those lead to the lab's installed Dynamo
            monkeypatch.setenv(name, value)
    if runtime == "pyxis":  # the plugin looks for enroot on the PATH of slurmd
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tools}")
    lab = make_lab(1, plugstack=images.build_plugstack(runtime, tmp_path))
    keys = {"runtime": runtime, "path": [tools, "/usr/sbin"], "import_on": "login"}
    images.write_squash_file(tmp_path / "shell.sqsh", images.build_shell_layer())
    images.write_squash_file(tmp_path / "empty.sqsh", images.build_layer({"etc/hostname": "empty"}))

    good = run_cluster_check(lab, tmp_path, "--image", tmp_path / "shell.sqsh", **keys)
    bad = run_cluster_check(lab, tmp_path, "--image", tmp_path / "empty.sqsh", **keys)

    assert (good["container"]["status"], good["locks"]["status"]) == ("ok", "unchecked"), good
    assert (bad.get("container") or bad["image"])["status"] == "failed"
