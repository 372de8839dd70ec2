"""Job directories keep working where they are moved or copied to, in the release's format and in ours."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from orchestrator.daemon.service import Daemon
from orchestrator.daemon.storage.record_file import encode_record, read_record
from orchestrator.host.local import LocalHost
from orchestrator.model.codec import FORMAT, to_builtins
from orchestrator.model.layout import AttemptDirectory
from orchestrator.model.records import replace
from orchestrator.model.stored_paths import decode_attempt_status, encode_attempt_status
from tests.support.released import extract_release, find_differences


async def rewrite_in_current_format(root):
    for path in root.glob("*/job.json"):
        path.write_bytes(encode_record(await read_record(LocalHost(), path.parent)))
    for path in root.glob("*/attempts/*/report.json"):
        attempt = AttemptDirectory(path.parent)
        path.write_bytes(
            encode_attempt_status(replace(decode_attempt_status(path.read_bytes(), attempt), format=FORMAT), attempt)
        )


def write_profile(root):
    path = root.with_suffix(".yaml")
    path.write_text(yaml.safe_dump({"cluster": "site", "jobs_dir": str(root)}))
    return str(path)


async def test_the_current_format_stores_no_path_of_the_jobs_root(tmp_path):
    extract_release(tmp_path)
    await rewrite_in_current_format(tmp_path / "jobs")

    paths = [*tmp_path.glob("jobs/*/job.json"), *tmp_path.glob("jobs/*/attempts/*/report.json")]
    assert len(paths) == 15
    assert [path for path in paths if f"{tmp_path}/jobs" in path.read_text()] == []


@pytest.mark.parametrize("stored_format", [1, FORMAT])
async def test_a_moved_root_serves_results_logs_and_causes_at_their_new_paths(tmp_path, stored_format):
    manifest = extract_release(tmp_path)
    old_root, new_root = tmp_path / "jobs", tmp_path / "moved"
    if stored_format == FORMAT:
        await rewrite_in_current_format(old_root)
    replies = json.loads(json.dumps(manifest["replies"]).replace(f"{old_root}/", f"{new_root}/"))

    async with Daemon(tmp_path / "home") as daemon:
        await daemon.get_job(manifest["jobs"]["resumed"])
        old_root.rename(new_root)
        await daemon.attach_cluster(write_profile(new_root))

        for job in manifest["jobs"].values():
            view = await daemon.get_job(job)
            [expected] = replies[f"status {job}"]
            actual = json.loads(json.dumps(to_builtins(view)))
            assert list(find_differences(expected, actual, ignored_keys=("revision",))) == []
            for point in (point for point in view.points if point.path):
                assert await daemon.read_result(job, point.point) == Path(point.path).read_bytes()
            for step in (step for step in view.steps if step.started_at):
                assert (await daemon.read_log(job, step.name)).size == Path(step.log).stat().st_size
            assert (await daemon.read_log(job, "supervisor")).complete
        assert list((await daemon.get_stats()).roots) == [str(new_root)]
        assert [entry.node for entry in await daemon.list_quarantined_nodes()] == ["n02"]


async def test_a_job_directory_that_is_copied_into_a_root_is_served_without_its_original(tmp_path):
    job = extract_release(tmp_path / "old")["jobs"]["succeeded"]
    root = tmp_path / "jobs"
    async with Daemon(tmp_path / "home") as daemon:
        await daemon.attach_cluster(write_profile(root))
        shutil.copytree(tmp_path / "old/jobs" / job, root / job)
        # This name has the form of a job's id.
        shutil.copytree(root / job, root / "baseline")
        shutil.rmtree(tmp_path / "old")
        await daemon.attach_cluster(write_profile(root))

        assert [view.directory for view in (await daemon.list_jobs()).jobs] == [str(root / job)]
        assert json.loads(await daemon.read_result(job, "c1"))["completed"] == 2
        assert (await daemon.read_log(job, "agg-0")).text


async def test_the_copy_of_an_unfinished_job_does_not_replace_the_original(tmp_path):
    job = extract_release(tmp_path)["unfinished_jobs"]["running"]
    original_root = tmp_path / "unfinished-jobs"
    for path in original_root.glob("*/job.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"state": "held"}))
    shutil.copytree(original_root, tmp_path / "copy")

    async with Daemon(tmp_path / "unfinished-home") as daemon:
        await daemon.attach_cluster(write_profile(tmp_path / "copy"))
        assert (await daemon.get_job(job)).directory == str(original_root / job)
