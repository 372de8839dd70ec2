import pytest

from orchestrator.daemon.storage.node_quarantine import parse_host_lists, select_faulty_nodes
from orchestrator.model.errors import UsageError
from orchestrator.model.job import Quarantined

PARTITION = [f"n{number}" for number in range(1, 9)]


def create_entry(node, job="abcdefgh"):
    return Quarantined(node=node, cluster="lab", reason="", job=job, since=0, until=1)


def test_quarantine_takes_at_most_a_quarter_of_a_partition():
    nodes, skip_reason = select_faulty_nodes(
        ["n2", "n3"], allocated=PARTITION[:4], partition=PARTITION, entries=[create_entry("n8")]
    )
    assert nodes == ("n2",) and "cap of 2" in skip_reason


def test_manually_added_nodes_do_not_count_towards_the_cap():
    entries = [create_entry("n7", job=None), create_entry("n8", job=None)]
    assert select_faulty_nodes(["n2"], allocated=PARTITION[:4], partition=PARTITION, entries=entries) == (("n2",), "")


def test_a_fault_on_every_node_quarantines_none():
    assert select_faulty_nodes(["n1", "n2"], allocated=["n1", "n2"], partition=PARTITION, entries=[])[0] == ()


def test_host_lists_are_expanded():
    assert parse_host_lists(["n[01-02,07],login", "n01"]) == ["n01", "n02", "n07", "login"]


@pytest.mark.parametrize("text", ["", "n[a-b]", "n[1-999999999]", "n[1-9][1-9]", "n 1", "a[1-99999],b[1-99999]"])
def test_a_bad_or_huge_host_list_is_refused(text):
    with pytest.raises(UsageError):
        parse_host_lists([text])
