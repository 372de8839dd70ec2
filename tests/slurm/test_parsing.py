"""Forms of Slurm's output that the lab cannot produce: accounting, typed GPUs, limits."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.slurm import parsing
from orchestrator.slurm.hostlist import expand_hostlist


@pytest.mark.parametrize(
    "text", ["a", "n[01-03,07],login", "r[1-2]-n[08-10]", "n[9-11]", "gb-nvl-043-compute[01-02],x[7]"]
)
def test_host_lists_expand_as_slurm_expands_them(lab, text):
    assert expand_hostlist(text) == lab.run_command("scontrol", "show", "hostnames", text).stdout.split()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 5400),
        ("5:30", 330),
        ("4:00:00", 14400),
        ("1-02", 93600),
        ("1-02:03", 93780),
        ("1-02:03:04", 93784),
        ("UNLIMITED", None),
        ("", None),
    ],
)
def test_durations(text, seconds):
    assert parsing.parse_duration_s(text) == seconds


def parse_rows(*lines):
    return parsing.parse_jobs(parsing.split_job_rows("\n".join(line.replace("|", parsing.SEPARATOR) for line in lines)))


def test_accounting_rows():
    jobs = parse_rows(
        "7|CANCELLED by 1000|None|gpu|None assigned|None|50|0:0|",
        "8|TIMEOUT|None|gpu|n[1-2]|10|50|0:15|a comment",
        "on two lines",
    )

    assert [(j.state, j.nodes, j.started_at, j.ended_at, j.signal) for j in jobs.values()] == [
        ("CANCELLED", (), None, 50, 0),
        ("TIMEOUT", ("n1", "n2"), 10, 50, 15),
    ]


@pytest.mark.parametrize(
    ("first", "second", "state"),
    [
        ("COMPLETED", "CANCELLED", "COMPLETED"),
        ("FAILED", "NODE_FAIL", "NODE_FAIL"),
        ("COMPLETED", "COMPLETING", "COMPLETING"),
        ("COMPLETED", "SOMETHING_NEW", "SOMETHING_NEW"),
    ],
)
def test_the_state_of_a_heterogeneous_job(first, second, state):
    (job,) = parse_rows(f"7+1|{second}|None|p|b|1|2|0:0|t", f"7+0|{first}|None|p|a|1|2|0:0|t").values()

    assert (job.id, job.state, job.nodes, job.has_ended) == ("7", state, ("a", "b"), state in parsing.PHASE_BY_STATE)


def test_one_partitions_limit_does_not_fail_a_job_that_may_use_another():
    jobs = parse_rows("1|PENDING|PartitionTimeLimit|short||N/A|N/A|0|", "2|PENDING|PartitionTimeLimit|short,long||||0|")

    assert [bool(job.never_starts_hint) for job in jobs.values()] == [True, False]


@pytest.mark.parametrize(
    ("state", "reason", "expected_hint"),
    [
        ("PENDING", "Job's QOS not permitted to use this partition (p allows a not b)", "Set a QOS"),
        ("PENDING", "uid 1000 not in group permitted to use this partition (p). groups allowed: a", "Unix groups"),
        ("PENDING", "AssocMaxGRESPerJob", "fewer nodes"),
        ("PENDING", "QOSMaxCpuMinutesPerJobLimit", "time_limit"),
        ("PENDING", "QOSMaxMemoryPerNode", "on each node"),
        ("PENDING", "QOSMinCpuNotSatisfied", "larger jobs"),
        ("RESV_DEL_HOLD", "Reservation maint was deleted", "reservation"),
        ("PENDING", "Job's QOS not known, so it can't use this partition (p allows a)", None),
        ("PENDING", "QOSMaxGRESPerUser", None),
        ("PENDING", "QOSGrpNodeLimit", None),
        ("PENDING", "Reservation", None),
        ("PENDING", "ReqNodeNotAvail, Reserved for maintenance", None),
    ],
)
def test_only_permanent_reasons_fail_a_pending_job(state, reason, expected_hint):
    hint = parse_rows(f"1|{state}|{reason}|p||N/A|N/A|0:0|")["1"].never_starts_hint

    assert expected_hint in hint if expected_hint else hint is None


@pytest.mark.parametrize(("gres", "gpu_type"), [("gpu:no_consume:4", ""), ("gpu:h100:no_consume:4(S:0)", "h100")])
def test_gpus_that_slurm_does_not_consume_are_counted(gres, gpu_type):
    (node,) = parsing.parse_nodes(f"NodeName=g1 CPUTot=1 Gres={gres} RealMemory=1 State=IDLE\n")

    assert (node.gpus, node.gpu_type) == (4, gpu_type)


@settings(derandomize=True, max_examples=50)
@given(st.text(st.characters(exclude_characters=f"\n{parsing.SEPARATOR}")) | st.just('{ "a": 1}'))
def test_the_tag_round_trips_through_any_comment(comment):
    assert (
        parsing.parse_job(["1", "RUNNING", "", "", "", "", "", "0", parsing.add_comment_tag(comment, "j.1")]).comment
        == "j.1"
    )


def test_typed_gpus_limits_and_drained_nodes():
    (node,) = parsing.parse_nodes(
        "NodeName=g1 Arch=aarch64 CPUTot=144 AvailableFeatures=gb300,nvl Gres=gpu:gb300:4(S:0-1),shard:gb300:16 "
        "NodeAddr=10.0.0.1 OS=Linux 6.8 #1 SMP RealMemory=900000 State=IDLE+DRAIN Partitions=a,b Reason=State=bad\n"
    )
    (partition,) = parsing.parse_partitions(
        "PartitionName=a Default=NO MaxNodes=18 MaxTime=1-00:00:00 Nodes=(null) State=DOWN DefMemPerCPU=2000\n"
    )

    assert (node.gpus, node.gpu_type, node.architecture, node.is_usable) == (4, "gb300", "aarch64", False)
    assert (partition.max_nodes, partition.max_time_s, partition.nodes, partition.is_up) == (18, 86400, (), False)
    assert (partition.default_memory_mib_per_cpu, partition.default_memory_mib_per_node) == (2000, None)
