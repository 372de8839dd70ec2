"""A few faults of the campaign in `benchmarks/fault_campaign.py`."""

import os

import pytest

from tests.support.faults import InjectedFault, open_fault_lab, run_fault

pytestmark = [pytest.mark.lab, pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small disk, which takes root")]


@pytest.mark.parametrize(
    "fault",
    [
        InjectedFault("kill", "etcd", "bring-up"),
        InjectedFault("freeze", "client", "last point"),
        InjectedFault("fill the disk", "", "last point"),
        InjectedFault("delete the index", "", "measuring"),
    ],
    ids=str,
)
def test_a_fault_is_diagnosed_and_no_invariant_is_violated(fault):
    with open_fault_lab() as lab:
        result = run_fault(lab, fault, {"policy": {"frozen_s": 5}})

    assert result.violations == []
    assert result.is_cause_correct is not False, result.cause
