"""Which custom commands may share a deployment, and what their scoring adds to an estimate."""

from types import SimpleNamespace

import pytest

from orchestrator.daemon.inputs.job_digests import can_share_deployment
from orchestrator.daemon.queries.estimates import _estimate_duration_s
from orchestrator.model.attempt import Span
from orchestrator.model.job import JobPoint
from tests.support.daemon_records import create_attempt, create_record
from tests.support.planning import make_recipe, plan_recipe


def plan_custom_command(benchmark_keys, **keys):
    benchmark = {"type": "custom", "command": "true", **benchmark_keys}
    return plan_recipe(make_recipe(benchmark=benchmark, policy={"share_custom": True}, **keys))


@pytest.mark.parametrize(
    ("benchmark_keys", "keys", "can_share"),
    [({}, {}, True), ({"prepare_command": "pip install client"}, {}, False), ({}, {"reuse_container": True}, False)],
)
def test_a_command_that_needs_a_named_container_gets_its_own_bring_up(benchmark_keys, keys, can_share):
    assert can_share_deployment(plan_custom_command(benchmark_keys, **keys)) == can_share


def test_an_estimate_has_the_bring_up_and_not_the_scoring():
    attempts = (
        create_attempt(1, spans=(Span(kind="bring-up", start=1, end=601),)),
        create_attempt(2, spans=(Span(kind="bring-up", start=700, end=701),), is_scoring=True),
    )
    points = (
        JobPoint(point="custom", verdict="valid", started_at=601, ended_at=661, attempt=1),
        JobPoint(point="score", verdict="valid", started_at=701, ended_at=1701, attempt=2),
    )
    record = create_record(attempts=attempts, points=points)
    index = SimpleNamespace(find_job_ids=lambda *_, **__: ["job"], get_entry=lambda _: SimpleNamespace(record=record))

    assert _estimate_duration_s(index, plan_custom_command({}), record.digests, needs_bring_up=True) == 660
