"""A job's record changes only through the transitions of `TrackedJob`."""

import ast
from pathlib import Path

import pytest

import orchestrator.daemon
from orchestrator.model.job import FINAL_STATES, STATE_TRANSITIONS
from tests.support.daemon_records import create_attempt


def test_a_record_cannot_be_changed_from_outside(create_job):
    job = create_job(attempts=(create_attempt(),))
    for owner, name in ((job, "record"), (job.record, "state"), (job.last_attempt, "outcome")):
        with pytest.raises(AttributeError):
            setattr(owner, name, None)
    # Only a record whose containers are all immutable is hashable.
    assert hash(job.record)


def test_no_module_accesses_a_private_attribute_of_another_object():
    accesses = [
        f"{path.name}:{node.lineno}: {ast.unparse(node)}"
        for path in Path(orchestrator.daemon.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
        if ast.unparse(node.value) != "self"
    ]
    assert accesses == []


def test_a_transition_is_indexed_and_published_and_leaves_earlier_snapshots_unchanged(registry, create_job):
    job = create_job()
    snapshot = job.record

    job.start_preparation()

    assert (snapshot.state, job.record.state, job.is_saved) == ("queued", "preparing", False)
    assert job.record.revision > snapshot.revision
    assert registry.index.get_entry(job.id).record == job.record
    assert registry.tracker.changes.get_nowait() == (job, job.record)


def test_a_transition_of_an_evicted_job_does_not_reach_the_index(registry, create_job):
    job = create_job()
    registry.drop_job(job)

    job.start_preparation()

    assert registry.index.get_entry(job.id) is None and not registry.active_jobs


def test_an_illegal_transition_changes_nothing(create_job):
    job = create_job(state="succeeded")
    snapshot = job.record
    with pytest.raises(AssertionError, match="from succeeded to queued"):
        job.return_to_queue("", 0.0)
    assert job.record is snapshot


def test_every_state_is_reachable_and_every_unfinished_one_can_be_cancelled():
    assert {state for targets in STATE_TRANSITIONS.values() for state in targets} == set(STATE_TRANSITIONS)
    assert {state for state, targets in STATE_TRANSITIONS.items() if "cancelled" not in targets} == FINAL_STATES
