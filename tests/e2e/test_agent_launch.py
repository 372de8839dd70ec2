"""Slurm fails to launch a node's agent, as it does when it suspends the job during the launch."""

import os
import shutil

from tests.support.jobs import submit_recipe, write_light_cluster

LAUNCH_ERROR = "srun: error: Task launch for StepId=11.1 failed on node n02: Unexpected missing socket error"


def submit_with_failing_launches(lab, tmp_path, failure_count):
    programs = tmp_path / "programs"
    programs.mkdir()
    launches = tmp_path / "launches"
    (programs / "srun").write_text(f"""#!/bin/sh
case "$*" in *agent-1*)
  echo >> {launches}
  if [ "$(wc -l < {launches})" -le {failure_count} ]; then
    printf '%s\\n' 'srun: got SIGCONT' '{LAUNCH_ERROR}' >&2
    exit 1
  fi
esac
exec {shutil.which("srun")} "$@"
""")
    (programs / "srun").chmod(0o755)
    env = {"PATH": f"{programs}:{os.environ['PATH']}"}
    return submit_recipe(lab, tmp_path, cluster=write_light_cluster(lab, tmp_path), env=env), launches


def test_a_failed_launch_is_repeated_in_the_allocation(lab, tmp_path):
    job, launches = submit_with_failing_launches(lab, tmp_path, 1)

    status = job.wait_for_end()

    assert (status["state"], len(status["attempts"])) == ("succeeded", 1), status["cause"]
    assert launches.read_text() == "\n\n"


def test_a_second_failed_launch_is_attributed_to_slurm(lab, tmp_path):
    job, _ = submit_with_failing_launches(lab, tmp_path, 2)

    cause = job.wait_for_end()["cause"]

    assert cause["cause"].endswith(LAUNCH_ERROR)
    assert cause["retry"] == "other-nodes"
