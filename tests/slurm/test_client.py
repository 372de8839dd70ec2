"""The contract of the Slurm client, on whichever Slurm is first on PATH."""

import os
import shutil

import pytest
from packaging.version import Version

from orchestrator.host.local import LocalHost
from orchestrator.model.versions import parse_release
from orchestrator.slurm.client import SlurmClient
from orchestrator.slurm.errors import SlurmUnavailableError, SubmitLimitError, SubmitRefusedError, SubmitUnknownError
from tests.support.wait import wait_until_async

ONE_NODE = [{"nodes": "1"}]


@pytest.fixture
def submit(lab, tmp_path):
    async def submit(script, components=ONE_NODE, *, slurm=lab.slurm, tag="tag", env=None, output=tmp_path / "out"):
        env = {"PATH": os.environ["PATH"], **(env or {})}
        return await slurm.submit_job(
            script, components, tag=tag, name="a | name", output=str(output), cwd=str(tmp_path), env=env
        )

    return submit


async def wait_for_job(slurm, job_id, condition):
    async def find_job():
        job = (await slurm.list_jobs() or {}).get(job_id)
        return job if job and condition(job) else None

    return await wait_until_async(find_job, description=f"job {job_id}")


async def test_a_job_has_the_submitters_environment_and_directory_and_not_the_daemons(
    lab, submit, tmp_path, monkeypatch
):
    monkeypatch.setenv("DAEMON_VARIABLE", "leaked")
    output = tmp_path / "100%j done"
    enclosing = {"SLURM_JOB_ID": "9", "SLURM_MEM_PER_CPU": "1", "SBATCH_ARRAY_INX": "1-3"}
    script = 'echo "$GREETING|$DAEMON_VARIABLE|$SLURM_MEM_PER_CPU|$PWD"; exit 5'

    job_id = await submit(script, tag="j1.1", env={"GREETING": "a b", **enclosing}, output=output)
    job = await wait_for_job(lab.slurm, job_id, lambda job: job.has_ended)

    assert output.read_text() == f"a b|||{tmp_path}\n"
    assert (job.state, job.exit_code, job.signal, job.comment) == ("FAILED", 5, 0, "j1.1")
    assert len(job.nodes) == 1 and job.started_at <= job.ended_at
    assert await lab.slurm.get_final_state(job_id) == job
    assert "Requeue=0" in lab.run_command("scontrol", "show", "job", job_id).stdout


async def test_a_users_squeue_settings_hide_no_job(lab, submit, monkeypatch):
    job_id = await submit("true")
    for name in ("SQUEUE_PARTITION", "SQUEUE_NAMES", "SQUEUE_ACCOUNT", "SLURM_TIME_FORMAT"):
        monkeypatch.setenv(name, "relative")
    monkeypatch.setenv("SQUEUE_STATES", "suspended")
    monkeypatch.setenv("SQUEUE_FORMAT", "%j")

    assert (await wait_for_job(lab.slurm, job_id, lambda job: job.has_ended)).ended_at


@pytest.mark.parametrize("comment", ["for the paper | v2", '{"reaper": {"exempt": "60"}}'])
async def test_a_recipes_own_comment_is_kept_beside_the_tag(lab, submit, comment):
    job_id = await submit("true", [{"comment": comment}], tag="j2.1")

    assert (await lab.slurm.list_jobs())[job_id].comment == "j2.1"
    assert comment.strip("{") in lab.run_command("squeue", "-h", "-t", "all", "-j", job_id, "-o", "%k").stdout


async def test_a_pending_job_has_its_reason_and_can_be_cancelled_twice(lab, submit):
    job_id = await submit("true", [{"begin": "now+3600"}])
    job = await wait_for_job(lab.slurm, job_id, lambda job: job.reason == "BeginTime")
    assert job.phase == "pending" and job.start_estimate and not job.never_starts_hint and not job.nodes

    await lab.slurm.cancel_jobs(job_id)
    await lab.slurm.cancel_jobs(job_id, "999999")

    assert (await wait_for_job(lab.slurm, job_id, lambda job: job.has_ended)).state == "CANCELLED"
    assert await lab.slurm.get_final_state("999999") is None


@pytest.mark.parametrize("host_lists", [["n[01-02]"], ["n01", ""]])
async def test_the_excluded_nodes_of_a_pending_job_can_be_replaced(lab, submit, host_lists):
    job_id = await submit("true", [{"begin": "now+3600", "exclude": "n04"}] * len(host_lists))
    try:
        await lab.slurm.set_excluded_nodes(job_id, host_lists)
        assert lab.run_command("squeue", "-h", "-j", job_id, "-S", "i", "-o", "%x").stdout.splitlines() == host_lists
    finally:
        await lab.slurm.cancel_jobs(job_id)


async def test_a_job_too_large_for_the_partition_is_known_to_never_start(lab, submit):
    too_many = [{"nodes": "50"}]
    with pytest.raises(SubmitRefusedError):
        await lab.slurm.test_submission(too_many)

    try:
        job_id = await submit("true", too_many)
    except SubmitRefusedError as refusal:  # some releases refuse it, and others keep it pending
        assert "nodes" in refusal.hint
        return
    try:
        job = await wait_for_job(lab.slurm, job_id, lambda job: job.reason.startswith("Partition"))
        assert "too few nodes" in job.never_starts_hint
    finally:
        await lab.slurm.cancel_jobs(job_id)


async def test_a_heterogeneous_job_is_one_job_with_its_nodes_in_order(make_lab, submit):
    slurm = make_lab(3).slurm
    parts = [{"nodelist": "n03", "gpus-per-node": "8"}, {"nodes": "2", "gpus-per-node": "8"}]

    job_id = await submit("exit 3", parts, slurm=slurm, tag="het")
    job = await wait_for_job(slurm, job_id, lambda job: job.has_ended)

    assert (job.nodes, job.state, job.exit_code, job.comment) == (("n03", "n01", "n02"), "FAILED", 3, "het")
    assert list(await slurm.list_jobs()) == [job_id]


@pytest.mark.parametrize(
    ("directives", "expected_hint"),
    [
        ({"partition": "nowhere"}, "slurm.partition"),
        ({"gpus-per-node": "9"}, "gpus_per_node"),
        ({"no-such-option": "1"}, "sbatch_directives"),
        ({"time": "soon"}, "slurm.time_limit"),
        ({"exclude": "x99"}, "exclude_nodes"),
        ({"constraint": "h100"}, "constraint"),
    ],
)
async def test_a_rejected_submission_has_a_hint_and_creates_no_job(lab, submit, directives, expected_hint):
    lab.wait_until_idle()
    for attempt in (submit("true", [directives]), lab.slurm.test_submission([directives])):
        with pytest.raises(SubmitRefusedError) as refusal:
            await attempt
        assert expected_hint in refusal.value.hint, refusal.value
    await lab.slurm.test_submission(ONE_NODE)
    assert not [job for job in lab.list_slurm_jobs() if not job.has_ended]


async def test_segment_is_offered_exactly_where_sbatch_takes_it(lab):
    has_segment = await lab.slurm.has_segment()

    assert has_segment == (parse_release(await lab.slurm.get_version()) >= Version("24.05"))
    if not has_segment:
        with pytest.raises(SubmitRefusedError, match="use_segment_sbatch_directive"):
            await lab.slurm.test_submission([{"segment": "1"}])


async def test_partitions_and_nodes(lab):
    (partition,) = await lab.slurm.list_partitions()
    nodes = await lab.slurm.list_nodes()

    assert (partition.name, partition.is_default, partition.is_up) == ("lab", True, True)
    assert (partition.nodes, partition.max_time_s, partition.max_nodes) == (tuple(lab.nodes), None, None)
    assert [(n.name, n.address, n.gpus, n.architecture, n.partitions, n.is_usable) for n in nodes] == [
        (name, lab.get_node_address(name), 8, os.uname().machine, ("lab",), True) for name in lab.nodes
    ]
    assert await lab.slurm.list_accounts() == []


async def test_a_dead_node_is_a_node_failure_and_the_job_is_not_requeued(make_lab, submit):
    lab = make_lab(2)
    job_id = await submit("sleep 600", [{"nodes": "2", "requeue": ""}], slurm=lab.slurm)
    await wait_for_job(lab.slurm, job_id, lambda job: job.state == "RUNNING")

    lab.power_off("n02")
    lab.mark_down("n02")

    assert (await wait_for_job(lab.slurm, job_id, lambda job: job.has_ended)).state == "NODE_FAIL"
    assert [node.is_usable for node in await lab.slurm.list_nodes()] == [True, False]


async def test_an_unresponsive_controller_means_unknown(make_lab, submit):
    lab = make_lab(1, extra_conf="MessageTimeout=1")
    job_id = await submit("sleep 600", slurm=lab.slurm)
    lab.stop_controller()

    assert await lab.slurm.list_jobs() is None
    with pytest.raises(SlurmUnavailableError):
        await lab.slurm.cancel_jobs(job_id)
    with pytest.raises(SubmitUnknownError):
        await submit("true", slurm=lab.slurm)

    lab.start_controller()
    assert not (await wait_for_job(lab.slurm, job_id, lambda job: True)).has_ended


@pytest.mark.parametrize(
    ("script", "error"),
    [
        # Limits need an accounting database, so these messages of a real site are replayed.
        ("echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; echo \"$POLICY\" >&2; exit 1", SubmitLimitError),
        ("echo 'sbatch: error: QOSMinGRES' >&2; echo \"$POLICY\" >&2; exit 1", SubmitRefusedError),
        ("echo 'allocation failure: MaxJobCount limit reached' >&2; exit 1", SubmitLimitError),
        ("echo 'sbatch: error: Rate limit exceeded, please retry later' >&2; exit 1", SubmitUnknownError),
        ("exec sleep 600", SubmitUnknownError),
        ("kill -9 $$", SubmitUnknownError),
        ("echo 'Welcome'", SubmitUnknownError),
    ],
)
async def test_other_ways_in_which_sbatch_fails(submit, tmp_path, script, error):
    (tmp_path / "sbatch").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "sbatch").chmod(0o755)
    policy = (
        "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy "
        "(job submit limit, user's size and/or time limits)"
    )
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "POLICY": policy}

    with pytest.raises(error):
        await submit("true", slurm=SlurmClient(LocalHost(), env, submit_timeout_s=1 if "sleep" in script else 60))


async def test_an_sbatch_that_is_slower_than_the_query_timeout_still_submits(lab, submit, tmp_path):
    real = shutil.which("sbatch", path=lab.env["PATH"])
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\nsleep 0.3\nexec {real} "$@"\n')
    (tmp_path / "sbatch").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{lab.env['PATH']}", "SLURM_CONF": lab.env["SLURM_CONF"]}
    slurm = SlurmClient(LocalHost(), env, timeout_s=0.1)

    assert await slurm.has_segment() == await lab.slurm.has_segment()
    assert await submit("true", slurm=slurm) in await lab.slurm.list_jobs()


async def test_missing_slurm_commands_are_reported(submit, tmp_path, monkeypatch):
    (tmp_path / "env").symlink_to("/usr/bin/env")
    slurm = SlurmClient(LocalHost(), {"PATH": str(tmp_path)})
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        with pytest.raises(SubmitRefusedError, match="slurmserve lab up"):
            await submit("true", slurm=slurm)
        with pytest.raises(SlurmUnavailableError, match="scontrol is not installed"):
            await slurm.list_nodes()
