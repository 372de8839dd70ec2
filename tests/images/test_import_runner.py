"""Where the importing process runs: in a Slurm job, or on a login node that is reached over ssh."""

import asyncio
import sys

import pytest

from orchestrator.host.base import HostUnreachableError
from orchestrator.images.errors import ImageError
from orchestrator.images.import_runner import IMPORT_TAG_PREFIX, PREFERRED_RESOURCES
from tests.support.image_cache import ImageCacheHarness, build_image_plan, wait_while_running
from tests.support.images import build_shell_layer, create_private_env
from tests.support.lab import start_lab
from tests.support.registry import FOREIGN
from tests.support.wait import wait_until, wait_until_async

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def loopback_lab():
    """Its nodes reach this machine's loopback."""
    with start_lab(2, rootless=True) as lab:
        yield lab


@pytest.fixture
def lab(loopback_lab, cache):
    cache.configure(import_on="slurm", default_partition="lab", env={"SLURM_CONF": loopback_lab.env["SLURM_CONF"]})
    loopback_lab.earlier = len(loopback_lab.list_slurm_jobs())
    yield loopback_lab
    loopback_lab.wait_until_idle()


def list_new_jobs(lab):
    return lab.list_slurm_jobs()[lab.earlier :]


async def test_many_jobs_share_one_small_import_job_even_across_a_restart(cache, lab, proxy, registry):
    cache.configure(import_sbatch={"hold": ""})
    plan = build_image_plan(
        main=proxy.shell, sbatch=({"nodes": "2", "gpus-per-node": "8", "account": "team", "exclusive": ""},)
    )
    before_restart = asyncio.gather(*(cache.prepare_async(plan) for _ in range(8)))
    await wait_until_async(lambda: any("queued as Slurm job" in line for line in cache.progress))
    before_restart.cancel()
    await asyncio.wait([before_restart])
    cache.progress.clear()

    after_restart = asyncio.gather(*(cache.prepare_async(plan) for _ in range(8)))
    await wait_until_async(lambda: any("JobHeld" in line for line in cache.progress))
    (job,) = list_new_jobs(lab)
    job_details = lab.run_command("scontrol", "show", "job", job.id).stdout
    lab.run_command("scontrol", "release", job.id)

    assert {prepared.images["main"].digest for prepared in await after_restart} == {registry.shell}
    assert (len(list_new_jobs(lab)), proxy.layers_sent) == (1, 1)
    assert job.comment.startswith(IMPORT_TAG_PREFIX)
    assert "Account=team" in job_details
    assert "NumNodes=1" in job_details
    assert "CPUs/Task=16" in job_details
    assert "gpu" not in job_details.partition("Command=")[0]
    await cache.prepare_async(plan)
    assert len(list_new_jobs(lab)) == 1


def test_a_cancelled_import_job_leaves_nothing_in_the_cache(cache, lab, proxy):
    proxy.transfer_enabled.clear()
    client = cache.start_cli("import", proxy.shell)
    wait_while_running(client, proxy.stalled.is_set)
    (job,) = list_new_jobs(lab)
    assert f"Slurm job {job.id}" in cache.read_lock_holder()["who"]

    lab.run_command("scancel", job.id)

    assert f"Slurm job {job.id}, ended as CANCELLED" in client.communicate()[1]
    wait_until(lambda: cache.list_names("tmp") == [])
    assert cache.list_names("entries") == []


def test_a_failure_in_the_job_and_a_refused_job_name_their_cause(cache, lab, proxy):
    proxy.layer_status = 429
    with pytest.raises(ImageError, match=r"(?is)429|too many.*The log is") as error_info:
        cache.prepare_image(proxy.shell)
    assert error_info.value.transient

    lab.wait_until_idle()  # An import that has yet to end would be joined.
    cache.configure(import_sbatch={"partition": "nowhere"})
    with pytest.raises(ImageError, match=r"(?is)invalid partition.*import_sbatch"):
        cache.prepare_image(proxy.shell)


def test_over_ssh_the_work_is_done_on_the_login_node(tmp_path, sshd, proxy, registry):
    cache = ImageCacheHarness(tmp_path)
    cache.env["HOME"] = str(sshd.home)
    scratch = create_private_env(tmp_path)["APPTAINER_TMPDIR"]
    cache.configure(ssh="login", python="/of/another/architecture", login_python=sys.executable)
    cache.install_shim(
        "apptainer", f'echo "$HOME $APPTAINER_TMPDIR ${{SSH_CONNECTION:+remote}}" > {tmp_path}/seen; real "$@"'
    )

    assert cache.prepare_image(proxy.shell, job="j1").digest == registry.shell
    assert (tmp_path / "seen").read_text() == f"{sshd.remote_home} {scratch} remote\n"
    assert [(image["result"], image["jobs"]) for image in cache.run_json("prune", "--all")] == [("kept", ["j1"])]
    with pytest.raises(ImageError, match="404"):
        cache.prepare_image(f"{proxy.address}/test/shell:none")

    cache.configure(login_python=None)
    with pytest.raises(ImageError, match=r"(?s)cannot run on the login node.*login_python"):
        cache.prepare_image(proxy.shell)


def test_an_import_job_on_a_node_of_the_wrong_architecture_fails(cache, lab, proxy, registry):
    registry.push_image("test/foreign:1", [build_shell_layer()], architecture=FOREIGN)
    cache.configure(architecture={"arm64": "aarch64", "amd64": "x86_64"}[FOREIGN])
    with pytest.raises(ImageError, match="its import job got a node that is"):
        cache.prepare_image(f"{proxy.address}/test/foreign:1")
    assert proxy.layers_sent == 0


def test_nodes_that_are_too_small_for_the_usual_import_job_still_import(cache, lab, proxy, registry, monkeypatch):
    monkeypatch.setitem(PREFERRED_RESOURCES, "cpus-per-task", "4096")
    assert cache.prepare_image(proxy.shell).digest == registry.shell


async def test_over_ssh_an_import_job_outlasts_a_dropped_connection(cache, lab, sshd, proxy, registry):
    cache.configure(ssh="login", python=sys.executable)
    proxy.transfer_enabled.clear()
    first = asyncio.create_task(cache.prepare_async(build_image_plan(main=proxy.shell)))
    await wait_until_async(lambda: proxy.stalled.is_set() or first.done(), timeout_s=200)
    sshd.is_refusing = True
    sshd.drop_connections()
    with pytest.raises(HostUnreachableError):
        await first
    sshd.is_refusing = False
    proxy.transfer_enabled.set()

    assert (await cache.prepare_async(build_image_plan(main=proxy.shell))).images["main"].digest == registry.shell
    assert (len(list_new_jobs(lab)), proxy.layers_sent) == (1, 1)
