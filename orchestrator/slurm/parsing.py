"""The output of squeue, sacct and scontrol, in the forms that Slurm 22.05 to 26.05 print."""

import os
import re
from collections.abc import Iterable

from orchestrator.model.records import replace
from orchestrator.slurm.hostlist import expand_hostlist
from orchestrator.slurm.records import PHASE_BY_STATE, SlurmJob, SlurmNode, SlurmPartition

SEPARATOR = "\x1f"
_SHARED_FIELDS = ("State", "Reason", "Partition", "NodeList")
SQUEUE_FIELDS = ("JobArrayID", *_SHARED_FIELDS, "StartTime", "EndTime", "exit_code", "Comment")
SACCT_FIELDS = ("JobID", *_SHARED_FIELDS, "Start", "End", "ExitCode", "Comment")

_TAG = re.compile(r'(?: slurmserve=|"slurmserve":")([^\s"]+)')
_PAIR = re.compile(r"(\w+)=(\S*)")
_GPUS = re.compile(r"(?:^|,)gpu(?::(?!no_consume)([^:,(]+))?(?::no_consume)?:(\d+)(?=$|[,(])")
# If a component of a heterogeneous job ends in one of these states, that explains why the others ended.
_ROOT_CAUSE_STATES = ("NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "TIMEOUT", "OUT_OF_MEMORY")


def add_comment_tag(comment: str, tag: str) -> str:
    """Return `comment` with `tag` added. Sites read settings from comments, so the recipe's comment is preserved."""
    if not comment:
        return tag
    if re.match(r'\s*\{\s*"', comment):
        return comment.replace("{", f'{{"slurmserve":"{tag}",', 1)
    return f"{comment} slurmserve={tag}"


def parse_job(fields: Iterable[str]) -> SlurmJob:
    """Parse one row, in the order of SQUEUE_FIELDS, with times in seconds since the epoch."""
    job_id, state, reason, partition, nodes, start, end, status, comment = fields
    state = state.partition(" ")[0]  # sacct says "CANCELLED by 1000"
    phase = PHASE_BY_STATE.get(state, "running")
    exit_code, signal = _parse_exit_status(status)
    tag = _TAG.search(comment)
    return SlurmJob(
        id=job_id,
        state=state,
        reason=_parse_text(reason),
        partition=partition,
        nodes=tuple(expand_hostlist(_parse_text(nodes))),
        start_estimate=_parse_time(start) if phase == "pending" else None,
        started_at=_parse_time(start) if phase != "pending" and _parse_text(nodes) else None,
        ended_at=_parse_time(end) if phase == "ended" else None,
        exit_code=exit_code,
        signal=signal,
        comment=tag[1] if tag else _parse_text(comment),
    )


def split_job_rows(text: str) -> list[list[str]]:
    """Split `text` into rows of fields, dropping the continuation lines of multi-line comments."""
    rows = (line.split(SEPARATOR, len(SQUEUE_FIELDS) - 1) for line in text.split("\n"))
    return [row for row in rows if len(row) == len(SQUEUE_FIELDS)]


def parse_jobs(rows: Iterable[Iterable[str]]) -> dict[str, SlurmJob]:
    components: dict[str, dict[int, SlurmJob]] = {}
    for row in map(parse_job, rows):
        leader, _, offset = row.id.partition("+")
        components.setdefault(leader, {})[int(offset or 0)] = row
    return {
        leader: _merge_components(leader, [parts[n] for n in sorted(parts)]) for leader, parts in components.items()
    }


def parse_partitions(text: str) -> list[SlurmPartition]:
    return [
        SlurmPartition(
            name=fields["PartitionName"],
            is_default=fields["Default"] == "YES",
            is_up=fields["State"] == "UP",
            nodes=tuple(expand_hostlist(_parse_text(fields["Nodes"]))),
            max_nodes=_parse_count(fields["MaxNodes"]),
            max_time_s=parse_duration_s(fields["MaxTime"]),
            default_memory_mib_per_node=_parse_count(fields.get("DefMemPerNode", "")),
            default_memory_mib_per_cpu=_parse_count(fields.get("DefMemPerCPU", "")),
        )
        for fields in _parse_records(text, "PartitionName")
    ]


def parse_nodes(text: str) -> list[SlurmNode]:
    nodes = []
    for fields in _parse_records(text, "NodeName"):
        gpus = _GPUS.findall(fields.get("Gres", ""))
        nodes.append(
            SlurmNode(
                name=fields["NodeName"],
                address=fields.get("NodeAddr", fields["NodeName"]),
                state=fields["State"],
                architecture=fields.get("Arch", ""),
                gpus=sum(int(count) for _, count in gpus),
                gpu_type=gpus[0][0] if gpus else "",
                cpus=int(fields["CPUTot"]),
                memory_mib=int(fields["RealMemory"]),
                partitions=_parse_list(fields.get("Partitions", "")),
            )
        )
    return nodes


def parse_duration_s(text: str) -> int | None:
    """Parse M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. Return None for anything else, including UNLIMITED."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text, re.ASCII)
    if not match:
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def format_duration(seconds: int) -> str:
    """Format `seconds` as a Slurm time limit, rounded down to whole minutes."""
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:00"


def _merge_components(leader: str, parts: list[SlurmJob]) -> SlurmJob:
    if len(parts) == 1 and parts[0].id == leader:
        return parts[0]
    decisive = [part for part in parts if not part.has_ended] or [p for p in parts if p.state in _ROOT_CAUSE_STATES]
    representative = next((part for part in decisive if part.never_starts_hint), (decisive or parts)[0])
    return replace(
        parts[0],
        id=leader,
        state=representative.state,
        reason=representative.reason,
        ended_at=representative.ended_at,
        nodes=tuple(node for part in parts for node in part.nodes),
    )


def _parse_records(text: str, key: str) -> list[dict[str, str]]:
    """The first of each key wins, since free text such as a node's Reason comes last on a line."""
    lines = (line for line in text.split("\n") if line.startswith(f"{key}="))
    return [dict(reversed(_PAIR.findall(line))) for line in lines]


def _parse_text(field: str) -> str:
    return "" if field in ("(null)", "None", "None assigned", "N/A", "n/a") else field


def _parse_list(field: str) -> tuple[str, ...]:
    return tuple(filter(None, _parse_text(field).split(",")))


def _parse_time(field: str) -> float | None:
    return float(field) if field.isdigit() else None


def _parse_count(field: str) -> int | None:
    return int(field) or None if field.isdigit() else None


def _parse_exit_status(field: str) -> tuple[int, int]:
    """Parse `code:signal`, or the raw wait status that the squeue of Slurm 22.05 prints."""
    code, colon, signal = field.partition(":")
    if colon:
        return int(code), int(signal)
    status = int(code) & 0xFFFF if code.isdigit() else 0
    return (0, os.WTERMSIG(status)) if os.WIFSIGNALED(status) else (os.WEXITSTATUS(status), 0)
