"""Starts an attempt, either with `sbatch` or as an offer to another job's allocation.

The attempt is saved before Slurm or a supervisor can see it, so the daemon may be killed at any line.
"""

import asyncio
import contextlib
import shlex
import time
from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path

from orchestrator import __version__
from orchestrator.daemon.inputs.collection import read_inputs
from orchestrator.daemon.lifecycle.preparation import PreparedJob
from orchestrator.daemon.lifecycle.standby import format_queue_position
from orchestrator.daemon.scheduling.node_exclusion import build_directives
from orchestrator.daemon.scheduling.tracked_allocation import TrackedAllocation
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_record import JobRecord, format_slurm_tag
from orchestrator.host.outputs import claim_output_directory
from orchestrator.model.attempt import AttemptSpec, AttemptStatus
from orchestrator.model.codec import FormatError, decode_json, encode_json
from orchestrator.model.layout import AttemptDirectory
from orchestrator.model.masking import mask_to_builtins
from orchestrator.model.plan import Plan
from orchestrator.model.records import replace
from orchestrator.model.results import PointResult
from orchestrator.slurm.client import SlurmClient
from orchestrator.slurm.records import SlurmJob


async def submit_attempt(
    job: TrackedJob, prepared: PreparedJob, excluded_nodes: Collection[str], expected_s: float | None
) -> str:
    """Return the Slurm job id. If `sbatch` fails, its error is raised and the attempt stays open."""
    plan, site = prepared.spec.plan, prepared.cluster.build_site_settings()
    directory = job.directory.get_attempt(job.record.next_attempt)
    job.begin_attempt(directory.path)
    await _write_attempt_spec(job, prepared, expected_s)
    command = shlex.join([site.python, "-I", "-m", "orchestrator.supervisor", str(directory.path)])
    script = f"#!/bin/sh\nexec {command}\n"
    await job.host.write_file(directory.path / "batch.sh", script.encode())
    await job.save()
    return await SlurmClient(job.host, prepared.cluster.env).submit_job(
        script,
        build_directives(plan, excluded_nodes),
        tag=format_slurm_tag(directory.path),
        name=plan.name,
        output=str(directory.supervisor_log),
        cwd=prepared.spec.cwd,
        env=prepared.env,
    )


async def offer_attempt(
    job: TrackedJob, prepared: PreparedJob, allocation: TrackedAllocation, expected_s: float | None
) -> None:
    offer = f"{format_queue_position(job)}-{time.time_ns()}"
    job.begin_attempt(
        allocation.path, owner_job=allocation.owner_job, slurm_job_id=allocation.slurm_job_id, offer=offer
    )
    await _write_attempt_spec(job, prepared, expected_s)
    await job.save()
    await job.host.write_file(
        AttemptDirectory(allocation.path).offers_directory / offer, f"{job.last_attempt_directory.path}\n".encode()
    )


async def is_offer_published(job: TrackedJob) -> bool:
    """Return False if a daemon was killed between saving the attempt and writing its offer."""
    offered_path, taken_path = _get_offer_paths(job)
    return bool(await job.host.stat_path(offered_path) or await job.host.stat_path(taken_path))


async def withdraw_offer(job: TrackedJob) -> bool:
    """Return False if the supervisor has already taken the offer."""
    offered_path, taken_path = _get_offer_paths(job)
    try:
        await job.host.remove_path(offered_path)
    except FileNotFoundError:
        return await job.host.stat_path(taken_path) is None
    return True


async def abandon_attempt(job: TrackedJob, *, may_exist: bool = False) -> None:
    """Delete an attempt that never ran. If its Slurm job exists after all, that finds no spec and exits."""
    with contextlib.suppress(FileNotFoundError):
        await job.host.remove_path(job.last_attempt_directory.path)
    job.discard_attempt(reuse_number=not may_exist)


async def find_slurm_job_id(job: TrackedJob, slurm_jobs: Mapping[str, SlurmJob]) -> str | None:
    """Return the id of the Slurm job that an unconfirmed `sbatch` created, or None."""
    directory = job.last_attempt_directory
    for slurm_job in slurm_jobs.values():
        if slurm_job.comment == format_slurm_tag(directory.path):
            return slurm_job.id
    # Slurm stops listing a finished job after a few minutes.
    with contextlib.suppress(FileNotFoundError, FormatError):
        return decode_json(await job.host.read_file(directory.status_file), AttemptStatus).slurm_job_id
    return None


async def link_srtctl_log(job: TrackedJob) -> None:
    """Create `sweep_<id>.log`, which launch scripts start to tail as soon as `apply` returns."""
    spec, attempt = await job.files.read_spec(), job.last_attempt
    logs_directory = Path(spec.outputs or "", attempt.slurm_job_id or "", "logs")
    log_path = job.last_attempt_directory.supervisor_log
    if job.host.is_local and spec.format > 1:
        await asyncio.to_thread(claim_output_directory, logs_directory.parent, job.id)
    await job.host.make_dir(logs_directory, mode=0o700)
    await job.host.append_file(log_path, b"")
    link = logs_directory / f"sweep_{attempt.slurm_job_id}.log"
    # A hard link survives `gc` and is archived as a regular file, but cannot cross filesystems.
    if await job.host.stat_path(link) is None and (await job.host.run_command(["ln", str(log_path), str(link)])).status:
        await job.host.run_command(["ln", "-s", str(log_path), str(link)])


def _get_offer_paths(job: TrackedJob) -> tuple[Path, Path]:
    """Return the path of the open attempt's offer before and after the supervisor takes it."""
    attempt = job.last_attempt
    assert attempt.offer is not None
    owner_directory = AttemptDirectory(Path(attempt.allocation))
    return (owner_directory.offers_directory / attempt.offer, owner_directory.accepted_offers_directory / attempt.offer)


async def _write_attempt_spec(job: TrackedJob, prepared: PreparedJob, expected_s: float | None) -> None:
    record, spec, directory = job.record, prepared.spec, job.last_attempt_directory
    provenance = {
        "slurmserve": __version__,
        "recipe": spec.resolved,
        "cluster": record.cluster,
        "price_per_gpu_hour": spec.cluster.get("price_per_gpu_hour"),
        "fingerprint": record.fingerprint,
        "waivers": (*spec.plan.policy.waive, *(() if prepared.cluster.preflight else ("preflight",))),
        "unchecked": record.unchecked,
        "sweep": record.sweep,
        "tags": record.tags,
    }
    inputs = await read_inputs(job)
    attempt_spec = AttemptSpec(
        # A job that an earlier release queued may run on that release's staged supervisor.
        format=spec.format,
        job=job.id,
        attempt=job.last_attempt.number,
        plan=_order_canary_first(spec.plan, record),
        prepared=prepared.artifacts,
        site=prepared.cluster.build_site_settings(),
        cwd=spec.cwd,
        finished_points=tuple(_to_point_result(point) for point in record.kept_points),
        provenance=mask_to_builtins(provenance, await job.files.get_redactor()),
        fingerprint=record.fingerprint if record.can_share else None,
        allocation_digest=record.digests.allocation,
        files_digest=(inputs and inputs.files_digest) or job.id,
        expected_s=expected_s,
        outputs=spec.outputs,
    )
    paths = [directory.path]
    paths += [] if spec.outputs else [directory.logs_directory]
    if record.can_share or record.digests.allocation:
        paths += [directory.offers_directory, directory.accepted_offers_directory]
    for path in paths:
        await job.host.make_dir(path)
    if spec.outputs:
        # The log is linked into `outputs`, and Slurm keeps the mode of an existing file.
        await job.host.write_file(directory.supervisor_log, b"", mode=0o600)
    await job.host.write_file(directory.spec_file, encode_json(attempt_spec), mode=0o600)


def _order_canary_first(plan: Plan, record: JobRecord) -> Plan:
    if not (record.canary and record.canary.verdict == "running"):
        return plan
    names = record.canary.points.get(record.job, ())
    points = tuple(sorted(plan.benchmark.points, key=lambda point: point.name not in names))
    return replace(plan, benchmark=replace(plan.benchmark, points=points))


def _to_point_result(point: PointResult) -> PointResult:
    return PointResult(**{field.name: getattr(point, field.name) for field in fields(PointResult)})
