"""A cause that the logs do not prove says so, lists its rivals, and blames no node."""

from pathlib import Path

import pytest

from orchestrator.diagnosis.explain import find_root_cause
from tests.support.log_cases import expand_macros

ECC_ERROR = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


def diagnose_logs(directory, **logs):
    for name, lines in logs.items():
        (directory / f"{name}_w0.out").write_text("\n".join(expand_macros(lines)))
    return find_root_cause(directory)


def build_crash(exception, time="10:05:00"):
    return [f"[2026-03-04 {time} TP0] Scheduler hit an exception: Traceback (most recent call last):", exception]


def test_a_hardware_error_that_ended_its_process_blames_its_node(tmp_path):
    witness = build_crash("RuntimeError: Connection reset by peer")
    cause = diagnose_logs(tmp_path, n1_prefill=witness, n2_decode=build_crash(ECC_ERROR))
    assert (cause.certain, cause.suspect_nodes, cause.candidates) == (True, ("n2",), ())


def test_a_hardware_error_that_its_process_survived_blames_no_node(tmp_path):
    serving = [f"[2026-03-04 10:0{minute}:00 TP0] Decode batch, #running-req: 1" for minute in range(2, 5)]
    cause = diagnose_logs(
        tmp_path,
        n1_prefill=["[2026-03-04 10:05:00] ERROR Health check failed"],
        n2_decode=["[2026-03-04 10:01:00] ERROR A probe saw an uncorrectable ECC error", *serving],
    )
    assert (cause.rule, cause.certain, cause.suspect_nodes) == ("ecc-error", False, ())
    assert cause.cause.startswith("Not certain. ")
    assert [quote.text for quote in cause.candidates] == ["Health check failed"]


@pytest.mark.parametrize(("time", "is_certain"), [("10:05:00", False), ("10:05:09", True)])
def test_two_different_crashes_need_an_order(tmp_path, time, is_certain):
    cause = diagnose_logs(
        tmp_path, n1_prefill=build_crash("KeyError: 'scale'"), n2_decode=build_crash("ValueError: no such head", time)
    )
    assert (cause.certain, cause.shared) == (is_certain, "recipe" if is_certain else None)
    [other] = cause.effects if is_certain else cause.candidates[:1]
    assert Path(other.file).name != Path(cause.file).name
