import os
import shutil
import signal
import subprocess
import sys

from orchestrator.supervisor.agent import STEP_VARIABLE
from orchestrator.supervisor.agent.process_tracker import ProcessTracker, read_state
from orchestrator.supervisor.agent.scratch import create_scratch, remove_stale_scratch
from orchestrator.supervisor.agent.stop_recorder import StopRecorder
from tests.support.wait import wait_until


def test_a_steps_compiler_is_counted(tmp_path):
    tag = f"test{os.getpid()}"
    env = {STEP_VARIABLE: f"{tag}/decode-0", "SLURMD_NODENAME": "n1", "SLURM_STEP_ID": "0"}
    (tmp_path / "ptxas").symlink_to(shutil.which("cat"))
    with subprocess.Popen([tmp_path / "ptxas"], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdin.write(b"running\n")
        child.stdin.flush()
        child.stdout.readline()

        assert ProcessTracker(tag, "n1").measure_activity()["decode-0"]["compilers"] == 1


def test_a_stop_is_recorded_after_the_process_has_continued():
    recorder = StopRecorder()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        processes = [(child.pid, "decode-0")]
        recorder.sample_states(processes)
        assert recorder.get_latest_stops() == {}

        child.send_signal(signal.SIGSTOP)
        wait_until(lambda: read_state(child.pid) == "T")
        recorder.sample_states(processes)
        child.send_signal(signal.SIGCONT)
        recorder.sample_states(processes)

    assert list(recorder.get_latest_stops()) == ["decode-0"]


def test_the_stopped_pyxis_helper_is_ignored():
    tag = f"test{os.getpid()}"
    env = {STEP_VARIABLE: f"{tag}/task", "SLURMD_NODENAME": "n1", "SLURM_STEP_ID": "0"}
    processes, recorder = ProcessTracker(tag, "n1"), StopRecorder()
    with subprocess.Popen(["sh", "-c", "kill -STOP $$ ; exit 0"], env=env) as helper:
        try:
            wait_until(lambda: read_state(helper.pid) == "T")
            activity = processes.measure_activity()
            recorder.sample_states(processes.list_known())
        finally:
            helper.kill()

    assert activity["task"]["stopped"] == 0
    assert recorder.get_latest_stops() == {}


def test_only_scratch_directories_of_dead_agents_are_removed(tmp_path):
    live, dead, foreign = (tmp_path / f"slurmserve-{name}" for name in ("1-live", "2-dead", "3-foreign"))
    create_scratch(str(live))
    script = f"from orchestrator.supervisor.agent.scratch import create_scratch; create_scratch({str(dead)!r})"
    subprocess.run([sys.executable, "-c", script], check=True)
    foreign.mkdir()

    remove_stale_scratch(str(tmp_path))

    assert [path.exists() for path in (live, dead, foreign)] == [True, False, True]
