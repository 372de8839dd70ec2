"""Refinement of the supervisor's trigger cause from the logs."""

from datetime import UTC, datetime

import pytest

from orchestrator.diagnosis.explain import find_root_cause
from orchestrator.model.attempt import StepStatus
from orchestrator.model.cause import Cause
from orchestrator.model.records import replace

START = datetime(2026, 3, 4, 10, tzinfo=UTC).timestamp()
EXITED = Cause(
    code="step_exited", cause="decode-0 exited.", step="decode-0", node="n2", role="decode", time=START + 300
)
NVLINK = "RuntimeError: CUDA error: uncorrectable NVLink error detected"


@pytest.fixture
def diagnose(tmp_path):
    def diagnose(*, decode="", prefill="", status=1, trigger=EXITED, hour=10, nodes=("n2",)):
        steps = []
        for role, text, step_nodes in (("prefill", prefill, ("n1",)), ("decode", decode, nodes)):
            log = tmp_path / f"{role}.out"
            log.write_text(f"[2026-03-04 10:00:20] hello\n{text}\n".replace(" 10:", f" {hour:02}:"))
            steps.append(StepStatus(name=f"{role}-0", role=role, nodes=step_nodes, log=str(log), started_at=START))
        return find_root_cause(tmp_path, trigger=trigger, steps=[steps[0], replace(steps[1], status=status)])

    return diagnose


def test_the_steps_own_error_explains_its_exit(diagnose):
    cause = diagnose(decode=f"[2026-03-04 10:04:59] {NVLINK}")
    assert (cause.code, cause.step, cause.node, cause.line) == ("step_exited", "decode-0", "n2", 2)
    assert cause.cause.startswith("decode-0 exited. A GPU had")
    assert (cause.retry, cause.suspect_nodes) == ("other-nodes", ("n2",))


@pytest.mark.parametrize("hour", [2, 10, 18])
def test_an_earlier_error_of_a_peer_is_the_cause_and_only_its_node_is_suspected(diagnose, hour):
    cause = diagnose(
        prefill=f"[2026-03-04 10:04:50] {NVLINK}",
        decode="[2026-03-04 10:04:59] RuntimeError: Connection reset by peer",
        hour=hour,
    )
    assert (cause.step, cause.node, cause.suspect_nodes) == ("decode-0", "n2", ("n1",))
    assert cause.file.endswith("prefill.out")
    assert "In prefill-0: " in cause.cause


@pytest.mark.parametrize("hour", [2, 10, 18])
def test_a_later_error_of_another_step_is_a_symptom(diagnose, hour):
    cause = diagnose(prefill=f"[2026-03-04 10:05:03] {NVLINK}", hour=hour)
    assert replace(cause, file=None) == EXITED


@pytest.mark.parametrize("status", [0, 137])
def test_a_step_that_exited_without_an_error_stays_the_cause(diagnose, status):
    cause = diagnose(
        prefill="[2026-03-04 10:05:00] ERROR transport retry counter exceeded\nRuntimeError: no reply",
        decode="srun: error: n2: task 0: Killed",
        status=status,
    )
    assert replace(cause, file=None, advice=EXITED.advice) == EXITED
    assert cause.file.endswith("decode.out")
    assert ("host memory" in cause.advice) == (status == 137)


def test_an_oom_kill_is_the_cause_although_slurm_logs_it_late(diagnose):
    late = "[2026-03-04 10:05:02] error: Detected 1 oom_kill event in StepId=1.0"
    assert diagnose(decode=late, status=137).rule == "host-oom"


def test_a_log_of_several_nodes_is_no_evidence_against_one(diagnose):
    assert diagnose(decode=NVLINK, nodes=("n2", "n3")).suspect_nodes == ()
    assert diagnose(decode=f"[n3:77] {NVLINK}", nodes=("n2", "n3")).suspect_nodes == ("n3",)


def test_a_node_failure_outranks_the_crashes_that_it_causes(diagnose):
    trigger = Cause(code="node_failure", cause="n3 is down.", retry="other-nodes", suspect_nodes=("n3",))
    assert diagnose(decode=NVLINK, trigger=trigger) == trigger


def test_a_fatal_line_is_replaced_by_the_exception_below_it(diagnose):
    header = "[2026-03-04 10:05:00 TP0] Scheduler hit an exception: Traceback (most recent call last):"
    trigger = replace(EXITED, code="fatal_log", line=2, text=header)
    cause = diagnose(decode=f'{header}\n  File "a.py", line 1\nKeyError: 7', trigger=trigger, status=None)
    assert (cause.code, cause.line, cause.text) == ("fatal_log", 4, "KeyError: 7")


def test_a_kill_that_is_logged_before_the_fatal_line_is_its_cause(diagnose):
    lines = (
        "[2026-03-04 10:05:00] Subprocess scheduler_0 (pid=47) crashed with exit code -9. Triggering SIGQUIT",
        "[2026-03-04 10:05:00] SIGQUIT received. signum=None, frame=None. It usually means one child failed.",
    )

    cause = diagnose(decode="\n".join(lines), status=None, trigger=replace(EXITED, code="fatal_log", line=3))

    assert (cause.rule, cause.text) == ("killed", lines[0])
