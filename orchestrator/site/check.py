"""`cluster check`: tests a profile from the login node, and then in a small Slurm job."""

import asyncio
import contextlib
import os
import shlex
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.engines.dynamo import get_dynamo_capabilities
from orchestrator.host.base import Host, HostUnreachableError
from orchestrator.host.installation import compute_digest, read_package_files
from orchestrator.images.aliases import resolve_alias
from orchestrator.images.import_runner import build_import_directives
from orchestrator.images.preparation import prepare_artifacts
from orchestrator.images.remote_call import build_cache_settings, require_current_staging
from orchestrator.images.resolution import ArtifactRequirements
from orchestrator.model.backoff import Backoff
from orchestrator.model.codec import decode_json_lines, encode_json
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.plan import ImageSpec
from orchestrator.model.prepared import PreparedArtifacts
from orchestrator.model.records import replace
from orchestrator.site.probe import SETUP_HINT, SiteCheckResult, SiteProbeRequest
from orchestrator.slurm import hostlist
from orchestrator.slurm.client import SlurmClient
from orchestrator.slurm.records import SlurmJob

_DIRECTORY_KEYS = ("jobs_dir", "images_dir", "cache_dir")


@dataclass(frozen=True, kw_only=True)
class SiteCheck:
    cluster: ClusterConfig
    host: Host
    slurm: SlurmClient
    env: Mapping[str, str]
    image: str | None
    """If set, a container is started from this image."""
    dynamo: str | None
    wait_s: float
    """The timeout for the job to start."""
    progress: Callable[[str], None]

    async def run_checks(self) -> list[SiteCheckResult]:
        """Return the result of each check. The job and its files are removed, even on cancellation."""
        results: list[SiteCheckResult] = []
        stage = "slurm"
        try:
            node_count = await self._count_usable_nodes()
            results.append(
                SiteCheckResult(stage, "ok", f"{await self.slurm.get_version()}, with {node_count} usable nodes")
            )
            stage = "slurmserve"
            require_current_staging(self.cluster.build_site_settings().python)
            stage = "image"
            if self.cluster.runtime == "pyxis" and not await self.slurm.has_pyxis():
                remedy = "Set `runtime` to apptainer, or ask the site for Pyxis."
                results.append(SiteCheckResult("pyxis", "failed", "srun has no --container-image", remedy))
            prepared = await self._prepare_image()
            stage = "job"
            async with self._write_request(prepared) as request_file:
                results += await self._run_probe_job(request_file, min(node_count, 2))
        except SlurmserveError as error:
            results.append(SiteCheckResult(stage, "failed", str(error).partition("\n  ")[0], error.hint))
        except OSError as error:
            remedy = f"Point {', '.join(_DIRECTORY_KEYS)} at a shared directory that you can write to."
            results.append(SiteCheckResult("folders", "failed", f"{error.filename}: {error.strerror}", remedy))
        return _merge_results(results + self._list_unchecked(results))

    def _list_unchecked(self, results: list[SiteCheckResult]) -> list[SiteCheckResult]:
        checked = {result.check for result in results}
        if "jobs_dir" not in checked:
            return [SiteCheckResult("nodes", "unchecked", "no check ran on a compute node")]
        candidates = [SiteCheckResult("locks", "unchecked", "this check needs a second node")]
        if self.cluster.runtime != "none":
            candidates.append(
                SiteCheckResult("container", "unchecked", "none was started", "Name an image with --image.")
            )
        return [result for result in candidates if result.check not in checked]

    async def _count_usable_nodes(self) -> int:
        partitions = await self.slurm.list_partitions()
        partition_names = self.cluster.default_partition
        members = {
            n
            for p in partitions
            if (p.name in partition_names.split(",") if partition_names else p.is_default)
            for n in p.nodes
        }
        members -= set(hostlist.expand_hostlist(",".join(self.cluster.exclude_nodes)))
        usable_count = sum(node.is_usable for node in await self.slurm.list_nodes() if node.name in members)
        if not usable_count:
            raise SlurmserveError(
                f"the partition {partition_names or 'that is the default'} has no usable node",
                hint=f"Set default_partition to one of {', '.join(p.name for p in partitions)}, and see `sinfo -R`.",
            )
        return usable_count

    async def _prepare_image(self) -> PreparedArtifacts:
        images = {
            name: ImageSpec(reference=resolve_alias(name, self.cluster.containers)) for name in [self.image] if name
        }
        return await prepare_artifacts(
            ArtifactRequirements(settings=build_cache_settings(self.cluster), images=images),
            self.cluster,
            host=self.host,
            slurm=self.slurm,
            env=self.env,
            progress=self.progress,
            sbatch={},
        )

    @contextlib.asynccontextmanager
    async def _write_request(self, prepared: PreparedArtifacts) -> AsyncIterator[Path]:
        name = f".check-{os.urandom(4).hex()}"
        markers = {key: Path(getattr(self.cluster, key), name) for key in _DIRECTORY_KEYS}
        dynamo = self.dynamo or self.cluster.dynamo_version
        request = SiteProbeRequest(
            site=self.cluster.build_site_settings(),
            architecture=self.cluster.architecture,
            markers={key: str(marker) for key, marker in markers.items()},
            lock=str(markers["images_dir"] / "lock"),
            package=compute_digest(read_package_files()),
            oldest_nats=get_dynamo_capabilities(dynamo or "0.0").min_nats_version,
            dynamo=dynamo,
            prepared=prepared,
            gpu_count=None if self.cluster.import_sbatch else self.cluster.gpus_per_node,
            mount_targets=tuple(
                target.partition(":")[0].rstrip("/") for target in self.cluster.default_mounts.values()
            ),
        )
        try:
            for marker in markers.values():
                await self.host.make_dir(marker, mode=0o700)
            await self.host.write_file(markers["jobs_dir"] / "request.json", encode_json(request))
            yield markers["jobs_dir"] / "request.json"
        finally:
            for marker in markers.values():
                with contextlib.suppress(OSError, HostUnreachableError):
                    await self.host.remove_path(marker)

    async def _run_probe_job(self, request_file: Path, node_count: int) -> list[SiteCheckResult]:
        cluster, output = self.cluster, request_file.with_name("output")
        sbatch = build_import_directives(cluster, {}) | {
            "nodes": str(node_count),
            "ntasks": str(node_count),
            "time": "00:10:00",
        }
        if cluster.gpus_per_node and cluster.use_gpus_per_node_directive and not cluster.import_sbatch:
            sbatch["gpus-per-node"] = str(cluster.gpus_per_node)
        argv = [cluster.build_site_settings().python, "-I", "-m", "orchestrator.site.probe", str(request_file)]
        job_id = await self.slurm.submit_job(
            f'echo "$SLURMD_NODENAME is $(uname -m)"; exec {shlex.join(argv)}',
            [sbatch],
            tag="slurmserve-check",
            name="slurmserve-check",
            output=str(output),
            cwd="/",
            env=self.env if self.host.is_local else {},
        )
        try:
            job = await self._wait_for_job_end(job_id)
        finally:
            with contextlib.suppress(SlurmserveError):
                await self.slurm.cancel_jobs(job_id)
        # List the directory first: unlike opening the file, that refreshes the NFS lookup cache.
        if output.name not in [entry.name for entry in await self.host.list_dir(output.parent)]:
            raise SlurmserveError(
                f"Slurm job {job_id} ended as {job.state} and could write nothing in {cluster.jobs_dir}",
                hint="Point jobs_dir at a filesystem that the login and compute nodes share.",
            )
        text = await self.host.read_file(output)
        results = decode_json_lines(text, SiteCheckResult)
        if job.state == "COMPLETED":
            return [SiteCheckResult("job", "ok", f"Slurm job {job_id} ran", nodes=job.nodes), *results]
        lines = [line for line in text.decode(errors="replace").splitlines() if not line.startswith("{")]
        remedy = f"The profile's `architecture` must be the nodes'. {SETUP_HINT}"
        summary = "; ".join(dict.fromkeys(lines[:1] + lines[-1:]))
        return [
            *results,
            SiteCheckResult("python", "failed", f"Slurm job {job_id} ended as {job.state}: {summary}", remedy),
        ]

    async def _wait_for_job_end(self, job_id: str) -> SlurmJob:
        deadline, reported_state = time.monotonic() + self.wait_s, ""
        delays = iter(Backoff(0.25, factor=1.2, max_s=15))
        while True:
            await asyncio.sleep(next(delays))
            job = (await self.slurm.list_jobs() or {}).get(job_id) or await self.slurm.get_final_state(job_id)
            if job and job.has_ended:
                return job
            if job and job.never_starts_hint:
                raise SlurmserveError(f"Slurm job {job_id} would never start: {job.reason}", hint=job.never_starts_hint)
            state = f"{job.state} {job.reason}".strip() if job else "not listed"
            if time.monotonic() > deadline and not (job and job.phase == "running"):
                hint = "Increase --wait-minutes."
                raise SlurmserveError(f"Slurm job {job_id} was still {state}, so it was cancelled", hint=hint)
            if state != reported_state:
                self.progress(f"Slurm job {job_id} is {(reported_state := state)}")


def _merge_results(results: list[SiteCheckResult]) -> list[SiteCheckResult]:
    """Merge the results that differ only in their nodes."""
    nodes: dict[SiteCheckResult, list[str]] = {}
    for result in results:
        nodes.setdefault(replace(result, nodes=()), []).extend(result.nodes)
    return [replace(result, nodes=tuple(names)) for result, names in nodes.items()]
