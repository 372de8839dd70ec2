"""Excludes from a Slurm job the nodes that are quarantined, or that caused an earlier attempt to fail."""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path

from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.model.cause import PORT_HELD_BY_JOB
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.layout import AttemptDirectory
from orchestrator.model.plan import Plan
from orchestrator.slurm.client import SlurmClient
from orchestrator.slurm.hostlist import expand_hostlist
from orchestrator.slurm.records import SlurmPartition


class TooFewNodesError(Exception):
    """The partition has enough nodes for the job, but not without the excluded ones."""


def get_usable_nodes(partitions: Sequence[SlurmPartition], plan: Plan) -> set[str]:
    """Return the nodes of the plan's partitions, without those in its `exclude` directive."""
    nodes: set[str] = set()
    for component in plan.sbatch:
        names = component.get("partition", "").split(",")
        selected = [p for p in partitions if p.name in names or (p.is_default and names == [""])]
        nodes |= {node for p in selected for node in p.nodes} - set(expand_hostlist(component.get("exclude", "")))
    return nodes


def get_nodes_to_avoid(job: TrackedJob) -> frozenset[str]:
    return _get_faulty_nodes(job) | _get_port_conflict_nodes(job)


def select_excluded_nodes(job: TrackedJob, plan: Plan, partitions: Sequence[SlurmPartition]) -> frozenset[str]:
    """Return the nodes to add to `--exclude`. Raises TooFewNodesError."""
    usable = get_usable_nodes(partitions, plan)
    excluded = get_nodes_to_avoid(job) & usable
    # A port that another job holds is released when that job ends, so such a node is used if necessary.
    if len(usable - excluded) < plan.nodes:
        excluded = _get_faulty_nodes(job) & usable
    remaining_count = len(usable) - len(excluded)
    if remaining_count < plan.nodes <= len(usable):
        raise TooFewNodesError(
            f"it needs {plan.nodes} nodes, and {remaining_count} are left without {', '.join(sorted(excluded))}"
        )
    return excluded


def build_directives(plan: Plan, excluded_nodes: Collection[str]) -> list[dict[str, str]]:
    """Return the `sbatch` directives of each component of `plan`, with `excluded_nodes` added."""
    components = []
    for component in plan.sbatch:
        host_list = ",".join(filter(None, (component.get("exclude"), *sorted(excluded_nodes))))
        components.append({**component, "exclude": host_list} if host_list else component)
    return components


async def update_pending_exclusions(jobs: Sequence[TrackedJob], slurm: SlurmClient) -> None:
    """Apply the current quarantine to pending Slurm jobs, so that a sweep does not keep hitting one faulty node."""
    with contextlib.suppress(SlurmserveError):
        partitions = await slurm.list_partitions()
        for job in jobs:
            attempt = job.record.open_attempt
            if job.record.state != "pending" or attempt is None or attempt.owner_job or not attempt.slurm_job_id:
                continue
            # Slurm rejects the update if the job has started in the meantime.
            with contextlib.suppress(OSError, SlurmserveError, TooFewNodesError):
                plan = (await job.files.read_spec()).plan
                components = build_directives(plan, select_excluded_nodes(job, plan, partitions))
                await slurm.set_excluded_nodes(
                    attempt.slurm_job_id, [component.get("exclude", "") for component in components]
                )


async def mark_quarantined_allocations(jobs: Sequence[TrackedJob]) -> None:
    """Keep the allocations of `jobs` that have a quarantined node from taking standby jobs."""
    for job in jobs:
        if (attempt := job.record.open_attempt) and not _get_faulty_nodes(job).isdisjoint(attempt.nodes):
            with contextlib.suppress(OSError):
                await job.host.write_file(AttemptDirectory(Path(attempt.allocation)).quarantined_file, b"")


def _get_faulty_nodes(job: TrackedJob) -> frozenset[str]:
    quarantined = job.store.quarantine.list_entries(job.record.cluster)
    return frozenset((*(entry.node for entry in quarantined), *job.record.excluded_nodes))


def _get_port_conflict_nodes(job: TrackedJob) -> frozenset[str]:
    record = job.record
    causes = (attempt.cause for attempt in record.attempts if attempt.number >= record.first_counted_attempt)
    return frozenset(cause.node for cause in causes if cause and cause.node and cause.rule == PORT_HELD_BY_JOB)
