"""A damaged file is reported, is kept, and never hides a job or its allocation."""

import json
from pathlib import Path

import pytest

from orchestrator.daemon.service import Daemon
from orchestrator.model.errors import NotFoundError, SlurmserveError, UsageError
from tests.support.daemon_harness import create_script_recipe
from tests.support.released import extract_release
from tests.support.service import DaemonUnderTest
from tests.support.wait import wait_until_async

DAMAGES = {
    "trailing_comma": lambda data: data.rstrip()[:-1] + b",}",
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "not_utf8": lambda data: data.replace(b'":"', b'":"\xff'),
}


def damage_file(path, kind="trailing_comma"):
    path.write_bytes(content := DAMAGES[kind](path.read_bytes()))
    return content


def remove_index(home):
    for path in home.glob("index.sqlite*"):
        path.unlink()


async def read_reported_files(daemon):
    return [Path(file.path).read_bytes() for file in await daemon.list_damaged_files()]


@pytest.mark.parametrize(
    ("damages", "has_index"),
    [
        ({"job.json": "trailing_comma"}, True),
        ({"job.json": "zeroed"}, False),
        ({"spec.json": "empty"}, True),
        ({"job.json": "truncated", "spec.json": "not_utf8", "environment.json": "empty"}, False),
    ],
)
async def test_a_running_job_with_damaged_files_is_listed_and_can_be_cancelled(harness, damages, has_index):
    job = await harness.submit_job(create_script_recipe("exec sleep 600"))
    slurm_job_id = (await harness.wait_for_state(job, "running")).slurm_job_id
    await harness.stop()
    contents = [damage_file(harness.jobs_dir / job / name, kind) for name, kind in damages.items()]
    if not has_index:
        remove_index(harness.home)

    await harness.start()
    assert (await harness.wait_for_state(job, "running")).slurm_job_id == slurm_job_id
    assert (await harness.daemon.get_stats()).allocations == 1
    await harness.daemon.cancel_jobs([job])
    await harness.wait_for_state(job, "cancelled")
    await wait_until_async(lambda: all(slurm_job.has_ended for slurm_job in harness.list_slurm_jobs(job)))

    await harness.stop()
    await harness.start()
    assert (await harness.daemon.get_job(job)).state == "cancelled"
    assert sorted(await read_reported_files(harness.daemon)) == sorted(contents)
    assert len(harness.list_slurm_jobs(job)) == 1


async def test_a_pending_job_without_a_record_is_found_and_a_damaged_final_report_is_named(harness):
    pending = await harness.submit_job(create_script_recipe(sbatch_directives={"begin": "now+3600"}))
    wait, gate = harness.create_gate()
    finishing = await harness.submit_job(create_script_recipe(wait))
    slurm_job_id = (await harness.wait_for_state(pending, "pending")).slurm_job_id
    report = Path((await harness.wait_for_state(finishing, "running")).attempts[0].directory, "report.json")
    await harness.stop()
    gate.touch()
    await wait_until_async(lambda: harness.list_slurm_jobs(finishing)[0].has_ended)
    damage_file(report, "empty")
    (harness.jobs_dir / pending / "job.json").unlink()
    remove_index(harness.home)

    await harness.start()
    failed = await harness.wait_for_state(finishing, "failed")
    assert (failed.cause.code, failed.cause.file) == ("stored_format", str(report))
    assert [file.path for file in failed.damaged_files] == [str(report)]
    assert (await harness.daemon.get_job(slurm_job_id)).job == pending
    await harness.daemon.cancel_jobs([pending])
    await wait_until_async(lambda: harness.list_slurm_jobs(pending)[0].state == "CANCELLED")


async def test_ended_jobs_are_rebuilt_without_their_records_until_those_are_repaired(tmp_path):
    manifest = extract_release(tmp_path)
    originals = {path: path.read_bytes() for path in tmp_path.glob("jobs/*/job.json")}
    for path in originals:
        damage_file(path, "truncated")

    async with Daemon(tmp_path / "home") as daemon:
        for job in manifest["jobs"].values():
            view, [expected] = await daemon.get_job(job), manifest["replies"][f"status {job}"]
            assert (view.name, view.state, view.sweep) == (expected["name"], expected["state"], expected["sweep"])
            assert [point.metrics for point in view.points] == [p["metrics"] for p in expected["points"]]
            assert (view.cause and view.cause.file) == (expected["cause"] and expected["cause"]["file"])
        assert {Path(file.path) for file in await daemon.list_damaged_files()} == originals.keys()

        for path, content in originals.items():
            path.write_bytes(b"\xef\xbb\xbf" + content)
        assert await daemon.list_damaged_files() == []
        attached = await daemon.get_job(manifest["jobs"]["guest"])
        assert attached.attempts[0].host_job == manifest["jobs"]["succeeded"]


async def test_a_record_from_a_newer_release_is_reported_and_left_alone(tmp_path):
    path = tmp_path / "unfinished-jobs" / extract_release(tmp_path)["unfinished_jobs"]["running"] / "job.json"
    for record in path.parents[1].glob("*/job.json"):
        record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    content = path.read_bytes()

    async with Daemon(tmp_path / "unfinished-home") as daemon:
        assert {file.hint for file in await daemon.list_damaged_files()} == {"Upgrade slurmserve."}
    assert path.read_bytes() == content


async def test_logs_are_refused_while_the_secrets_to_mask_are_unknown(tmp_path):
    job = extract_release(tmp_path)["jobs"]["failed"]
    damage_file(tmp_path / "jobs" / job / "environment.json")
    async with Daemon(tmp_path / "home") as daemon:
        with pytest.raises(SlurmserveError, match=r"environment\.json"):
            await daemon.read_log(job, "supervisor")


@pytest.mark.parametrize("name", ["index.sqlite", "roots.json"])
async def test_a_damaged_file_of_the_home_hides_no_job(tmp_path, name):
    job_count = len(extract_release(tmp_path)["jobs"])
    async with Daemon(tmp_path / "home"):
        pass
    content = damage_file(tmp_path / "home" / name, "truncated")
    async with Daemon(tmp_path / "home") as daemon:
        assert (await daemon.list_jobs()).total == job_count
        assert await read_reported_files(daemon) == [content]
        Path((await daemon.list_damaged_files())[0].path).unlink()
        assert await daemon.list_damaged_files() == []


async def test_a_damaged_quarantine_still_holds_and_is_kept_when_it_is_rewritten(tmp_path):
    extract_release(tmp_path)
    content = damage_file(tmp_path / "jobs/quarantine.json")
    async with Daemon(tmp_path / "home") as daemon:
        assert await read_reported_files(daemon) == [content]
        assert [entry.node for entry in await daemon.clear_nodes(["n02"])] == ["n02"]
    async with Daemon(tmp_path / "home") as daemon:
        assert await daemon.list_quarantined_nodes() == []
        assert await read_reported_files(daemon) == [content]


def test_status_names_each_damaged_file_and_no_token_works(tmp_path):
    manifest = extract_release(tmp_path)
    job = manifest["jobs"]["succeeded"]
    (tmp_path / "home/service/listener.json").write_text("{}")
    names = (f"jobs/{job}/spec.json", "home/service/tokens.json", "home/service/listener.json")
    contents = {tmp_path / name: damage_file(tmp_path / name) for name in names}

    with DaemonUnderTest(tmp_path / "home") as service:
        listing = service.run("status")
        assert job in listing.stdout
        assert all(f"warning: {path} is damaged" in listing.stderr for path in contents)
        assert "spec.json is damaged" in service.run("status", job).stdout
        assert "No token works" in service.run("token", "create", "new", status=1).stderr
        with service.connect_tcp(manifest["tokens"]["full"]) as http:
            assert http.get("/v1/jobs").is_error
        assert [Path(file.path).read_bytes() for file in service.client.info().damaged_files] == [
            contents[tmp_path / names[index]] for index in (0, 2, 1)
        ]


async def test_clearing_acts_on_one_clusters_node_and_refuses_a_mistyped_name(harness):
    profiles = {}
    for name, directory in (("east", "a"), ("west", "a"), ("west", "b")):
        harness.set_cluster(cluster=name, jobs_dir=str(harness.directory / directory))
        profiles[name, directory] = str(harness.cluster.rename(harness.directory / f"{name}-{directory}.yaml"))
        await harness.daemon.quarantine_nodes(
            ["n01"], reason=directory, cluster=profiles[name, directory], env=harness.env
        )

    async def clear_nodes(*nodes, cluster=None):
        return [(e.cluster, e.reason) for e in await harness.daemon.clear_nodes(nodes, cluster=cluster)]

    for cluster in (None, "west"):
        with pytest.raises(UsageError, match="several clusters"):
            await clear_nodes("n01", cluster=cluster)
    with pytest.raises(NotFoundError, match="'n1' is not quarantined"):
        await clear_nodes("n01,n1", cluster="east")
    assert await clear_nodes("n[01-04]", cluster="east") == [("east", "a")]
    assert await clear_nodes("n01", cluster=profiles["west", "b"]) == [("west", "b")]
    assert await clear_nodes("n01") == [("west", "a")]
