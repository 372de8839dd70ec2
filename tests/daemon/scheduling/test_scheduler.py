from pathlib import Path
from unittest.mock import Mock

from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.daemon.scheduling.scheduler import MAX_PENDING_OFFERS, schedule_jobs
from orchestrator.daemon.scheduling.scheduler_control import SubmitPause
from orchestrator.daemon.scheduling.tracked_allocation import TrackedAllocation
from orchestrator.model.attempt import Span
from orchestrator.model.records import replace
from orchestrator.slurm.records import SlurmJob
from tests.support.daemon_records import create_attempt, create_record


def create_allocation(deployment="d", *, member_count=1, nodes=("n1", "n2"), **fields):
    return TrackedAllocation(
        path=Path("/jobs/ownerjob/attempts/1"),
        slurm_job_id="7",
        queue=("/jobs", "lab"),
        node_count=2,
        deployment=deployment,
        fingerprint="f",
        members={Mock(record=create_record()) for _ in range(member_count)},
        slurm_job=SlurmJob(id="7", state="RUNNING", nodes=nodes),
        **{"accepts_offers": True} | fields,
    )


def run_scheduler(*queued, starting=(), allocations=(), **options):
    return schedule_jobs(queued, starting=starting, allocations=allocations, now=1000.0, **options)


def create_unrelated_records(count, **fields):
    return [create_record(deployment=f"d{n}", image=f"i{n}", **fields) for n in range(count)]


def test_the_highest_priority_goes_first_and_then_the_oldest():
    old, new, urgent = create_unrelated_records(3, max_jobs=2)
    urgent = replace(urgent, priority=1)
    decision = run_scheduler(new, old, urgent)
    assert list(decision.starts) == [urgent.job, old.job]
    assert "limit of 2 jobs" in decision.wait_reasons[new.job]


def test_small_jobs_do_not_starve_a_large_one():
    large, small = create_unrelated_records(2, max_nodes=4)
    large, small = replace(large, nodes=4), replace(small, nodes=1)
    assert not run_scheduler(large, small, allocations=[create_allocation("other")]).starts


def test_a_job_attaches_to_an_equal_deployment_even_at_the_limit():
    job, allocation = create_record(can_share=True, max_jobs=1), create_allocation()
    assert run_scheduler(job, allocations=[allocation]).starts == {job.job: allocation}


def test_of_equal_jobs_one_asks_for_nodes_and_the_others_wait_for_it():
    first, second = create_record(can_share=True), create_record(can_share=True)
    decision = run_scheduler(first, second)
    assert decision.starts == {first.job: None} and first.job in decision.wait_reasons[second.job]
    assert not run_scheduler(second, starting=[(first, None)]).starts


def test_the_pending_offers_of_an_allocation_are_limited():
    decision = run_scheduler(
        create_record(can_share=True), allocations=[create_allocation(member_count=MAX_PENDING_OFFERS + 1)]
    )
    assert not decision.starts and "ownerjob" in next(iter(decision.wait_reasons.values()))


def test_a_job_gets_its_own_allocation_where_sharing_is_unsound():
    job = create_record(can_share=True)
    timed_out = create_attempt(outcome="declined", spans=(Span(kind="measuring", start=1),))
    for queued, allocation, options in [
        (create_record(can_share=False), create_allocation(), {}),
        (job, create_allocation(accepts_offers=False), {}),
        (job, create_allocation(member_count=0), {}),
        (job, create_allocation(mismatched_job_ids={job.job}), {}),
        (job, create_allocation(), {"quarantined": frozenset({"n2"})}),
        (create_record(can_share=True, excluded_nodes=("n1",)), create_allocation(), {}),
        (create_record(can_share=True, attempts=(timed_out,)), create_allocation(), {}),
    ]:
        assert run_scheduler(queued, allocations=[allocation], **options).starts == {queued.job: None}


def test_a_back_off_and_a_submit_pause_set_the_time_of_the_next_pass():
    assert run_scheduler(create_record(not_before=1030.0)).next_pass_at == 1030.0
    paused = run_scheduler(job := create_record(), pause=SubmitPause(1020.0, "QOSMaxSubmitJobPerUserLimit"))
    assert (paused.starts, paused.next_pass_at, paused.wait_reasons) == (
        {},
        1020.0,
        {job.job: "QOSMaxSubmitJobPerUserLimit"},
    )


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(-2, 2)), max_size=12), st.integers(0, 3))
def test_no_pass_exceeds_a_limit_or_omits_a_job(shapes, allocation_count):
    records = create_unrelated_records(len(shapes), max_jobs=4, max_nodes=8)
    queued = [
        replace(job, nodes=nodes, priority=priority) for job, (nodes, priority) in zip(records, shapes, strict=True)
    ]
    decision = run_scheduler(*queued, allocations=[create_allocation("other") for _ in range(allocation_count)])
    started = [job for job in queued if job.job in decision.starts]
    assert allocation_count + len(started) <= 4 and 2 * allocation_count + sum(job.nodes for job in started) <= 8
    assert sorted([*decision.starts, *decision.wait_reasons]) == sorted(job.job for job in queued)


def create_successor(**fields):
    """Return a member that waits only for an allocation's nodes."""
    attempt = create_attempt(offer="offer", owner_job="ownerjob")
    record = create_record(deployment="x", allocation="a", state="pending", attempts=(attempt,), **fields)
    return Mock(record=record, last_attempt=attempt)


def test_one_job_behind_a_limit_waits_for_each_allocation_with_its_digest():
    first, second = create_unrelated_records(2, allocation="a", max_jobs=1)
    allocation = create_allocation(digest="a")
    decision = run_scheduler(first, second, allocations=[allocation])
    assert decision.starts == {first.job: allocation}
    assert "limit of 1 jobs" in decision.wait_reasons[second.job]


def test_a_job_that_no_limit_holds_back_requests_its_own_allocation():
    job = create_record(deployment="x", allocation="a", max_jobs=2)
    assert run_scheduler(job, allocations=[create_allocation(digest="a")]).starts == {job.job: None}


def test_nodes_are_not_kept_from_a_job_that_is_ahead_in_the_queue():
    ahead = create_record(deployment="y", allocation="other", max_jobs=1)
    behind = create_record(deployment="x", allocation="a", max_jobs=1)
    allocation = create_allocation(digest="a")
    assert not run_scheduler(ahead, behind, allocations=[allocation]).starts

    allocation.members.add(successor := create_successor(max_jobs=1))
    assert run_scheduler(allocations=[allocation]).recalls == []
    assert run_scheduler(ahead, allocations=[allocation]).recalls == [successor.record.job]
