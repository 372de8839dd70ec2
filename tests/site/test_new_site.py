"""From nothing to a job, on the login node and from another machine."""

import concurrent.futures
import hashlib
import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import tarfile
from pathlib import Path

import httpx
import pytest
import yaml

from orchestrator.host.paths import get_shipped_directory
from orchestrator.model.errors import SlurmserveError
from orchestrator.site import bundle
from tests.support.lab import CLI, install_dynamo
from tests.support.wait import wait_until

RECIPE = get_shipped_directory("topologies") / "lab-disagg.yaml"
OTHER_ARCHITECTURE = {"x86_64": "aarch64", "aarch64": "x86_64"}[platform.machine()]


def get_statuses(results):
    return {result["check"]: result["status"] for result in results}


def test_a_site_is_set_up_over_ssh_and_runs_a_job_through_a_dropped_connection(
    make_lab, sshd, bundle_directory, tokenizer_dir, tmp_path
):
    lab = make_lab(2)
    (sshd.remote_home / ".bash_profile").write_text(
        f"export SLURM_CONF={lab.variables['SLURM_CONF']} PATH={Path(shutil.which('sbatch')).parent}:$PATH\n"
    )
    # This machine, as the laptop, cannot reach Slurm by itself.
    laptop = {"SLURM_CONF": "/nowhere", "SLURMSERVE_CLUSTER": "far", "MARK": "from the laptop"}

    (created,) = lab.run_json("cluster", "init", "far", "--ssh", "login", "--root", tmp_path / "shared", env=laptop)
    (staged,) = lab.run_json("cluster", "setup", "--from", bundle_directory, env=laptop)
    results = lab.run_json("cluster", "check", "--dynamo", "1.6.1", env=laptop)

    statuses = get_statuses(results)
    assert statuses.pop("gpus") == "unchecked" and set(statuses.values()) == {"ok"}, results
    assert Path(staged["python"]).is_relative_to(tmp_path / "shared") and staged["login_python"]
    assert lab.run_cli("cluster", "setup", "--from", bundle_directory, env=laptop).stderr == ""
    assert [path.name for path in (tmp_path / "shared/jobs").iterdir()] == []

    # With no container, the workers take Dynamo from this environment.
    profile = yaml.safe_load(Path(created["file"]).read_text())
    profile["path"].append(str(install_dynamo()))
    profile |= {"containers": {"lab": "none"}, "dynamo_version": "1.6.1", "fake_gpus": True}
    profile["shared_ports"] = lab.is_rootless
    Path(created["file"]).write_text(yaml.safe_dump(profile))
    model = ("--set", f"model.path={tokenizer_dir}")
    (job,) = lab.run_json("submit", RECIPE, *model, env=laptop)
    wait_until(lambda: lab.run_json("status", job["job"])[0]["steps"])
    sshd.is_refusing = True
    sshd.drop_connections()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(lab.run_cli, "wait", job["job"])
        wait_until(lambda: lab.list_slurm_jobs()[-1].has_ended)
        assert lab.run_json("status", job["job"])[0]["state"] in ("starting", "running")
        sshd.is_refusing = False
        waiting.result()

    (view,) = lab.run_json("status", job["job"])
    assert [point["verdict"] for point in view["points"]] == ["valid"] * 3
    assert len(view["attempts"]) == 1 and len(lab.list_slurm_jobs()) == 2
    assert "dynamo" in lab.run_cli("logs", job["job"], "prefill-0").stdout
    variables = json.loads(Path(view["directory"], "environment.json").read_text())["variables"]
    assert (variables["MARK"], variables["HOME"]) == ("from the laptop", str(sshd.remote_home))

    (served,) = lab.run_json("submit", RECIPE, *model, "--serve-only", env=laptop)
    command = [*CLI, "tunnel", served["job"], "--port", "0", "--json"]
    with subprocess.Popen(command, env=lab.env, stdout=subprocess.PIPE) as tunnel:
        try:
            url = json.loads(tunnel.stdout.readline())["url"]
            name = httpx.get(f"{url}/v1/models", timeout=60).json()["data"][0]["id"]
            sshd.drop_connections()
            wait_until(lambda: can_complete(url, name))
            lab.run_cli("cancel", served["job"])
            assert tunnel.wait(90) == 0
        finally:
            tunnel.kill()
    assert "serves nothing" in lab.run_cli("tunnel", job["job"], check=False).stderr


def can_complete(url, model):
    body = {"model": model, "prompt": "hello", "max_tokens": 3}
    try:
        return httpx.post(f"{url}/v1/completions", json=body, timeout=60).json()["usage"]["completion_tokens"] == 3
    except httpx.TransportError:
        return False


def test_an_srt_slurm_checkout_is_adopted_and_left_as_it_is(lab, bundle_directory, tmp_path):
    checkout = tmp_path / "srt-slurm"
    (checkout / "configs").mkdir(parents=True)
    text = 'cluster: old\ndefault_partition: lab\ndefault_time_limit: "1:00:00"\nmodel_paths: {m: ./weights}\n'
    (checkout / "srtslurm.yaml").write_text(text)

    (staged,) = lab.run_json(
        "cluster", "setup", "--from", bundle_directory, env={"SLURMSERVE_CLUSTER": ""}, cwd=checkout
    )

    assert (checkout / "srtslurm.yaml").read_text() == text
    saved = yaml.safe_load(Path(staged["file"]).read_text())
    assert (saved["configs_dir"], saved["model_paths"]) == (f"{checkout}/configs", {"m": f"{checkout}/weights"})
    assert [row["default_partition"] for row in lab.run_json("cluster", "list") if row["cluster"] == "old"] == ["lab"]


def test_a_site_with_older_staging_is_refused_until_setup_and_keeps_its_files(make_lab, bundle_directory, tmp_path):
    lab = make_lab(2)
    tools = tmp_path / "shared/tools"
    old_python = tools / platform.machine() / "slurmserve-0.1.0-0123456789ab/bin/python"
    old_etcd = tools / platform.machine() / "etcd-0123456789ab/etcd"
    own_program = tools / "apptainer/bin/apptainer"
    for path in (old_python, old_etcd, own_program):
        path.parent.mkdir(parents=True)
        path.write_text("in use")
    lab_path = yaml.safe_load(lab.cluster_file.read_text())["path"]
    path = [str(old_etcd.parent), str(own_program.parent), *lab_path]
    keys = {"jobs_dir": str(tmp_path / "shared/jobs"), "python": str(old_python), "path": path}
    cluster = ("--cluster", lab.write_cluster_file(tmp_path, **keys))

    for command in (("submit", RECIPE, "--wait"), ("cluster", "check"), ("images", "import", "./a.sqsh")):
        refusal = lab.run_cli(*command, *cluster, check=False)
        assert refusal.returncode and "slurmserve cluster setup" in refusal.stdout + refusal.stderr, command
    assert lab.list_slurm_jobs() == []

    (staged,) = lab.run_json("cluster", "setup", "--from", bundle_directory, *cluster)

    assert staged["path"][2:] == path[1:]
    assert [path.read_text() for path in (old_python, old_etcd, own_program)] == ["in use"] * 3
    assert get_statuses(lab.run_json("cluster", "check", *cluster))["slurmserve"] == "ok"


def test_the_staged_python_is_the_version_that_the_package_requires(bundle_directory, tmp_path):
    required = importlib.metadata.metadata("slurmserve")["Requires-Python"].removeprefix(">=")
    assert bundle.RELEASES["python"].version.startswith(f"{required}.")

    older = bundle.RELEASES["python"].get_archive_name(platform.machine(), "3.12.16+20261215")
    (tmp_path / older).write_bytes(b"")
    (tmp_path / "SHA256SUMS").write_text(f"{hashlib.sha256(b'').hexdigest()}  {older}\n")
    with pytest.raises(SlurmserveError, match=rf"(?s)has no cpython-{required}\..*cluster fetch"):
        bundle.read_bundle(tmp_path, platform.machine())


def test_fetch_keeps_the_files_and_checksums_of_others(mirror, bundle_directory, tmp_path):
    directory = shutil.copytree(bundle_directory, tmp_path / "copy", copy_function=os.link)
    archive, sums = next(directory.glob("nats-server-*")), directory / "SHA256SUMS"
    lines = [line for line in sums.read_text().splitlines() if archive.name not in line]
    lines += ["# checked by the site", f"{'0' * 64}  isos/debian.iso"]
    for path, text in ((sums, "\n".join(lines)), (archive, "a build of our own")):
        path.unlink()
        path.write_text(text)

    with pytest.raises(SlurmserveError, match="exists already"):
        mirror.fetch_bundle(directory, platform.machine())
    assert archive.read_text() == "a build of our own"

    archive.unlink()
    mirror.fetch_bundle(directory, platform.machine())
    assert sums.read_text().splitlines()[:-1] == lines


def test_an_archive_for_the_wrong_architecture_is_refused(lab, bundle_directory, tmp_path):
    (tmp_path / "site.yaml").write_text(f"architecture: {OTHER_ARCHITECTURE}\njobs_dir: shared/jobs\n")
    setup = ("cluster", "setup", "--cluster", tmp_path / "site.yaml", "--from")
    assert f"--architecture {OTHER_ARCHITECTURE}" in lab.run_cli(*setup, bundle_directory, check=False).stderr

    mislabelled = tmp_path / "mislabelled"
    mislabelled.mkdir()
    names = {platform.machine(): OTHER_ARCHITECTURE, "amd64": "arm64", "arm64": "amd64"}
    with open(mislabelled / "SHA256SUMS", "w") as sums:
        for digest, name in map(str.split, (bundle_directory / "SHA256SUMS").read_text().splitlines()):
            other = next(name.replace(native, foreign) for native, foreign in names.items() if native in name)
            os.link(bundle_directory / name, mislabelled / other)
            sums.write(f"{digest} *{other}\r\n")

    refusal = lab.run_cli(*setup, mislabelled, check=False)
    assert f"holds no python3 for {OTHER_ARCHITECTURE}, but one for {platform.machine()}" in refusal.stderr
    assert "python" not in (tmp_path / "site.yaml").read_text()


def test_a_damaged_copy_is_refused_and_fetched_again(mirror, bundle_directory, tmp_path):
    directory = shutil.copytree(bundle_directory, tmp_path / "copy", copy_function=os.link)
    archive = next(directory.glob("nats-server-*"))
    original = archive.read_bytes()
    archive.unlink()
    archive.write_bytes(original[:-1])

    with pytest.raises(SlurmserveError, match="does not match its checksum"):
        bundle.read_bundle(directory, platform.machine())

    assert mirror.fetch_bundle(directory, platform.machine()) == [f"Downloading {archive.name}"]
    assert archive.read_bytes() == original


def test_a_download_that_is_missing_or_differs_from_its_checksum_is_not_kept(mirror, tmp_path):
    with pytest.raises(SlurmserveError, match="HTTP 404"):
        mirror.fetch_bundle(tmp_path / "bundle", OTHER_ARCHITECTURE)

    unlisted = mirror.get_archive_path("python", OTHER_ARCHITECTURE)
    unlisted.write_bytes(b"<html>Please log in to the proxy</html>")
    with pytest.raises(SlurmserveError, match="does not match the published SHA256SUMS"):
        mirror.fetch_bundle(tmp_path / "bundle", OTHER_ARCHITECTURE)
    unlisted.unlink()

    assert list((tmp_path / "bundle").iterdir()) == []


@pytest.mark.opt_in
@pytest.mark.skipif(not os.environ.get("SLURMSERVE_TEST_INSTALL"), reason="set SLURMSERVE_TEST_INSTALL=1")
def test_libraries_for_another_architecture_hold_only_its_code(mirror, tmp_path):
    mirror.publish_archives(OTHER_ARCHITECTURE)
    mirror.fetch_bundle(tmp_path, OTHER_ARCHITECTURE)

    with tarfile.open(bundle.read_bundle(tmp_path, OTHER_ARCHITECTURE).archives["libraries"].path) as archive:
        machines = [archive.extractfile(file).read(20)[18] for file in archive if file.name.endswith(".so")]
    assert len(machines) > 20 and set(machines) == {183 if OTHER_ARCHITECTURE == "aarch64" else 62}
