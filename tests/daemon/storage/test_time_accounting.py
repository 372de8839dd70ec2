from orchestrator.daemon.storage.time_accounting import accrue_wait_time, compute_account, sum_accounts
from orchestrator.model.attempt import Span
from orchestrator.model.records import replace
from tests.support.daemon_records import create_attempt, create_record


def create_spans(*parts):
    return tuple(Span(kind=kind, start=start, end=end) for kind, start, end in parts)


OWNER_ATTEMPT = create_attempt(
    started_at=100.0,
    ended_at=200.0,
    spans=create_spans(("bring-up", 100, 160), ("warm-up", 160, 165), ("measuring", 166, 196), ("teardown", 197, 200)),
)
ATTACHED_ATTEMPT = create_attempt(
    started_at=200.0,
    ended_at=220.0,
    owner_job="ownerjob",
    reused=True,
    saved_s=60.0,
    spans=create_spans(("bring-up", 200, 201), ("measuring", 201, 220)),
)


def test_every_allocated_second_is_counted_once():
    account = compute_account(create_record(state="succeeded", attempts=[OWNER_ATTEMPT]), now=999)
    parts = (account.bring_up_s, account.warm_up_s, account.measuring_s, account.teardown_s, account.other_s)
    assert parts == (60, 5, 30, 3, 2)
    assert (account.held_s, account.node_s, account.gpu_s, account.measuring_share) == (100, 200, 1600, 0.3)


def test_a_sweep_counts_one_bring_up_and_what_reuse_saved():
    account = sum_accounts(
        compute_account(create_record(state="succeeded", attempts=[attempt]), now=999)
        for attempt in (OWNER_ATTEMPT, ATTACHED_ATTEMPT)
    )
    assert (account.bring_ups, account.saved_gpu_s, account.measuring_share) == (1, 60 * 16, 49 / 120)


def test_a_running_attempt_counts_until_now():
    running = create_attempt(started_at=100.0, spans=create_spans(("bring-up", 100, None)))
    assert compute_account(create_record(state="starting", attempts=[running]), now=130).bring_up_s == 30


def test_waiting_in_our_queue_and_in_slurms_adds_up():
    job = create_record(state_since=0.0)
    for state, at in (("preparing", 10), ("pending", 14)):
        job = replace(accrue_wait_time(job, at), state=state)
    account = compute_account(job, now=20)
    assert (account.queued_s, account.preparing_s, account.measuring_share) == (16, 4, None)
