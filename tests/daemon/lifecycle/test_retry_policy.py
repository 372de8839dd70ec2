import pytest

from orchestrator.daemon.lifecycle.retry_policy import decide_retry, find_shared_failure_scope
from orchestrator.model.cause import PORT_HELD_BY_JOB
from orchestrator.model.records import replace
from tests.support.daemon_records import create_attempt, create_cause, create_failed_record, create_record

TRANSIENT = create_cause(retry="same-nodes", text="[Errno 98] Address already in use", node="n1")


def create_nvlink_cause(node):
    text = f"{node} rank {node[-1]}: uncorrectable NVLink error at 0x7f{node[-1]}e"
    return create_cause(retry="other-nodes", text=text, node=node, suspect_nodes=(node,))


def test_a_recipes_own_fault_is_never_retried():
    assert not decide_retry(create_failed_record(create_cause(retry="no"))).should_retry


def test_a_transient_failure_is_retried_with_exponential_back_off_up_to_max_attempts():
    decisions = [decide_retry(create_failed_record(*[TRANSIENT] * count)) for count in (1, 2, 3)]
    assert [(d.should_retry, d.delay_s, d.excluded_nodes) for d in decisions] == [
        (True, 30, ()),
        (True, 60, ()),
        (False, 0, ()),
    ]
    assert "3 of 3 attempts" in decisions[2].reason


def test_the_next_attempt_keeps_its_number_after_a_manual_retry():
    job = create_failed_record(*[TRANSIENT] * 3, first_counted_attempt=3)
    assert decide_retry(job).reason.startswith("attempt 4 follows after 30 s (retry 1 of 2)")


def test_waiting_for_another_jobs_port_uses_no_attempt():
    conflict = create_cause(code="port_taken", rule=PORT_HELD_BY_JOB, retry="other-nodes", node="n1")

    decisions = [decide_retry(create_failed_record(*[conflict] * count)) for count in (1, 2, 5)]

    assert [(d.should_retry, d.delay_s, d.excluded_nodes) for d in decisions] == [(True, s, ()) for s in (0, 10, 150)]
    assert "(retry 1 of 2)" in decide_retry(create_failed_record(conflict, conflict, conflict, TRANSIENT)).reason


def test_a_nodes_fault_is_retried_without_that_node():
    decision = decide_retry(create_failed_record(create_nvlink_cause("n2")))
    assert decision.should_retry and decision.excluded_nodes == ("n2",) and "without n2" in decision.reason


def test_the_same_error_on_different_nodes_stops_the_retries_and_clears_the_quarantine():
    decision = decide_retry(create_failed_record(create_nvlink_cause("n2"), create_nvlink_cause("n3")))
    assert not decision.should_retry and decision.clears_quarantine and "different nodes" in decision.reason


def test_another_error_on_different_nodes_is_retried():
    disk = create_cause(retry="other-nodes", text="No space left on device", suspect_nodes=("n3",))
    assert decide_retry(create_failed_record(create_nvlink_cause("n2"), disk)).should_retry


@pytest.mark.parametrize("code", ["node_failure", "preempted"])
def test_a_repeated_random_failure_is_not_attributed_to_the_recipe(code):
    first, second = (create_cause(code=code, retry="other-nodes", suspect_nodes=(node,)) for node in ("n1", "n3"))
    assert decide_retry(create_failed_record(first, second)).should_retry


def test_declined_attempts_and_those_before_a_manual_retry_do_not_count():
    job = create_failed_record(TRANSIENT, TRANSIENT, TRANSIENT, first_counted_attempt=3)
    *earlier, last = job.attempts
    declined = create_attempt(3, outcome="declined")
    job = replace(job, attempts=(*earlier, declined, declined, last))
    assert decide_retry(job).should_retry and decide_retry(job).delay_s == 30


def test_the_time_limit_is_retried_only_for_an_attached_job():
    job = create_failed_record(create_cause(code="time_limit"))
    assert not decide_retry(job).should_retry
    job = replace(job, attempts=(replace(job.attempts[0], owner_job="abcdefgh"),))
    assert decide_retry(job).should_retry


def test_a_job_from_apply_is_never_retried():
    assert not decide_retry(create_failed_record(TRANSIENT, is_managed=False)).should_retry


@pytest.mark.parametrize(
    ("failure", "waiting", "shared"),
    [
        (create_failed_record(create_cause(shared="image")), create_record(deployment="other"), "image"),
        (create_failed_record(create_cause(shared="image")), create_record(deployment="other", image="other"), None),
        (create_failed_record(create_cause(shared="model")), create_record(deployment="other", image="other"), "model"),
        (create_failed_record(create_cause()), create_record(), "deployment"),
        (create_failed_record(create_cause(shared="recipe")), create_record(deployment="other"), None),
        (create_failed_record(create_cause(code="stalled"), was_ready=True), create_record(), None),
        (create_failed_record(create_cause(code="time_limit")), create_record(), None),
        (create_failed_record(create_cause(code="invalid_point", role="client")), create_record(), None),
        (create_failed_record(create_nvlink_cause("n1")), create_record(), None),
    ],
)
def test_a_failure_scope_covers_only_jobs_that_share_the_cause(failure, waiting, shared):
    assert find_shared_failure_scope(failure, waiting, [failure]) == shared


def test_one_error_in_two_deployments_has_the_scope_of_their_recipe():
    first, second = (
        create_failed_record(create_cause(text="unrecognized arguments: --x"), deployment=name) for name in "ab"
    )
    assert find_shared_failure_scope(second, create_record(deployment="c"), [first, second]) == "recipe"
    assert (
        find_shared_failure_scope(second, create_record(deployment="c", recipe="other.yaml"), [first, second]) is None
    )
