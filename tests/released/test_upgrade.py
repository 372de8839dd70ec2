"""Jobs that were unfinished when the daemon of release 0.1.0 stopped."""

import json
import sys

import pytest

from orchestrator.daemon.scheduling.tracked_allocation import QueueKey, TrackedAllocation
from orchestrator.daemon.service import Daemon
from orchestrator.daemon.storage.record_file import read_record
from orchestrator.daemon.timeouts import DaemonTimeouts
from orchestrator.host.installation import get_environment_prefix
from orchestrator.host.local import LocalHost
from orchestrator.model.codec import FORMAT
from orchestrator.model.job import INACTIVE_STATES
from tests.support.released import extract_release
from tests.support.shared import CHECKOUT
from tests.support.wait import wait_until_async


def extract_unfinished_jobs(lab, directory, python):
    replacements = {
        "/srv/site/home/lab/slurm.conf": lab.env["SLURM_CONF"],
        "/srv/slurmserve/.venv/bin/python": str(python),
        "/srv/slurmserve": str(CHECKOUT),
        "/srv/user": str(directory),
    }
    return extract_release(directory, replacements=replacements)["unfinished_jobs"]


async def wait_for_job(daemon, job, condition=lambda view: view.state in INACTIVE_STATES):
    async def get_matching_view():
        view = await daemon.get_job(job)
        return view if condition(view) else None

    return await wait_until_async(get_matching_view)


async def test_a_running_job_is_read_and_a_queued_one_runs_once_this_release_is_staged(lab, tmp_path):
    tools = tmp_path / "tools/x86_64"
    jobs = extract_unfinished_jobs(lab, tmp_path, tools / "slurmserve-0.1.0-0123456789ab/bin/python")

    async with Daemon(tmp_path / "unfinished-home", DaemonTimeouts(staging_poll_s=0.05)) as daemon:
        running = await wait_for_job(daemon, jobs["running"])
        assert running.state == "succeeded"
        assert [(p.point, p.verdict, p.mocker) for p in running.points] == [
            ("c1", "valid", True),
            ("c2", "valid", True),
        ]
        assert json.loads(await daemon.read_result(running.job, "c2"))["max_concurrency"] == 2

        await wait_for_job(daemon, jobs["queued"], lambda view: "cluster setup" in view.reason)
        python = tmp_path / "staging/bin/python"
        python.parent.mkdir(parents=True)
        python.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
        python.chmod(0o755)
        tools.mkdir(parents=True)
        python.parents[1].rename(tools / f"{get_environment_prefix()}0123456789ab")

        queued = await wait_for_job(daemon, jobs["queued"])
        assert queued.state == "succeeded", queued.cause
        assert (await daemon.read_log(queued.job, queued.steps[0].name)).text == "it ran\n"

    directory = tmp_path / "unfinished-jobs" / queued.job
    assert json.loads((directory / "job.json").read_text())["format"] == FORMAT
    # A profile's `python` may name the release's own environment, which reads no later format.
    assert json.loads((directory / "attempts/1/order.json").read_text())["format"] == 1


@pytest.mark.parametrize(("is_from_release", "expected"), [(True, False), (False, True)])
async def test_only_this_releases_supervisors_are_offered_jobs(tmp_path, is_from_release, expected):
    job = extract_release(tmp_path)["unfinished_jobs"]["running"]
    directory = tmp_path / "unfinished-jobs" / job
    if not is_from_release:
        stored = json.loads((directory / "job.json").read_text())
        (directory / "job.json").write_text(json.dumps(stored | {"format": FORMAT}))
    record = await read_record(LocalHost(), directory)

    assert TrackedAllocation.from_record(record, QueueKey("store", "site")).accepts_offers == expected
