"""Job queries use pyslurm if it is compatible, and fall back to squeue otherwise."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from orchestrator.slurm import pyslurm_client
from orchestrator.slurm.errors import SlurmUnavailableError
from tests.support.wait import wait_until_async


def list_child_pids():
    """Return the ids of the pyslurm processes that this test process has started."""
    pids = " ".join(path.read_text() for path in Path("/proc/self/task").glob("*/children"))
    return [int(pid) for pid in pids.split() if "pyslurm_child" in Path(f"/proc/{pid}/cmdline").read_text()]


async def run_finished_job(lab, *options):
    job_id = lab.run_command("sbatch", "--parsable", "-o", "/dev/null", *options, "--wrap", "exit 3").stdout.strip()
    await wait_until_async(lambda: any(job.id == job_id and job.has_ended for job in lab.list_slurm_jobs()))
    return next(job for job in lab.list_slurm_jobs() if job.id == job_id)


@pytest.mark.opt_in
@pytest.mark.skipif(not pyslurm_client.is_installed(), reason="needs pyslurm and its Slurm; see docs/testing.md")
async def test_the_real_pyslurm_matches_squeue_and_is_restarted_after_a_crash(lab, tmp_path):
    expected = [await run_finished_job(lab, "--comment=tag"), await run_finished_job(lab, "-N1", ":", "-N2")]
    existing_pids = set(list_child_pids())
    slurm = lab.slurm

    jobs = await slurm.list_jobs()
    assert [jobs[job.id] for job in expected] == expected
    (child_pid,) = set(list_child_pids()) - existing_pids

    os.kill(child_pid, signal.SIGKILL)
    assert (await slurm.list_jobs()).keys() == (await slurm.list_jobs()).keys() == jobs.keys()
    assert len(set(list_child_pids()) - existing_pids - {child_pid}) == 1


@pytest.mark.parametrize(
    ("module", "timeout_s"),
    [
        ("def slurm_api_version(): return 99, 5, 0", 60),
        ("raise ImportError('libslurm.so.44: cannot open shared object file')", 60),
        ("import os; os._exit(1)", 60),
        ("import time; time.sleep(600)", 1),
    ],
    ids=["another release", "no library", "ends the process", "blocks"],
)
async def test_squeue_is_the_fallback_for_pyslurm(lab, tmp_path, monkeypatch, module, timeout_s):
    (tmp_path / "pyslurm.py").write_text(module)
    client = pyslurm_client.PyslurmClient({"PYTHONPATH": str(tmp_path)}, await lab.slurm.get_version(), timeout_s)
    monkeypatch.setattr(pyslurm_client, "is_installed", lambda: True)
    monkeypatch.setattr(pyslurm_client, "PyslurmClient", lambda *arguments: client)
    job_id = lab.run_command("sbatch", "--parsable", "-o", "/dev/null", "--wrap", "true").stdout.strip()
    existing_pids = set(list_child_pids())

    assert job_id in await asyncio.wait_for(lab.slurm.list_jobs(), 100)
    assert set(list_child_pids()) <= existing_pids


FAKE_PYSLURM = """
import os, types
class RPCError(Exception): pass
def slurm_api_version(): return 24, 5, 0
class Jobs:
    def load():
        if os.environ.get("RPC_ERROR"): raise RPCError(os.environ["RPC_ERROR"])
        return {7: types.SimpleNamespace(
            id=7, heterogeneous_id=None, user_id=os.getuid(), state="RUNNING", state_reason=None, partition="p",
            allocated_nodes="n1", start_time=1, end_time=2, exit_code=0, exit_code_signal=0, comment="tag",
        )}
"""


async def test_a_pyslurm_of_the_same_release_returns_rows_or_its_error(tmp_path):
    (tmp_path / "pyslurm.py").write_text(FAKE_PYSLURM)
    env = {"PYTHONPATH": str(tmp_path)}

    rows = await pyslurm_client.PyslurmClient(env, "24.05.3", 60).query_rows()

    assert rows == [["7", "RUNNING", "", "p", "n1", "1", "2", "0:0", "tag"]]
    with pytest.raises(SlurmUnavailableError, match="controller is down"):
        await pyslurm_client.PyslurmClient(env | {"RPC_ERROR": "controller is down"}, "24.05.3", 60).query_rows()
