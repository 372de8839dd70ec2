"""Runs one import or download, on the login node or in a Slurm job, and reports its progress."""

import asyncio
import re
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.images.errors import ImageError
from orchestrator.images.ownership import RUN_NAME
from orchestrator.images.records import ImportRequest
from orchestrator.images.remote_call import LoginNode
from orchestrator.images.resolution import ImportStatus, get_import_status
from orchestrator.images.run_directory import ImportOutcome, ImportRunDirectory, create_run_directory
from orchestrator.model.backoff import Backoff
from orchestrator.model.codec import decode_json
from orchestrator.slurm.client import SlurmClient
from orchestrator.slurm.errors import SubmitLimitError, SubmitRefusedError, SubmitUnknownError
from orchestrator.slurm.records import SlurmJob
lazy from orchestrator.config.cluster_model import ClusterConfig

IMPORT_TAG_PREFIX = "slurmserve-image-"
"""The Slurm comment of an import job is this prefix and the name of its run directory."""

_IMPORTER_MODULE = "orchestrator.images.importer"
_IMPORT_TIMEOUT_S = 7 * 86400
# NFS may cache a negative lookup for a minute after another node has created the file.
_VISIBILITY_TIMEOUT_S = 90
_DEFAULT_DIRECTIVES = {"nodes": "1", "ntasks": "1", "time": "02:00:00"}
# A site's default may be one core and 4 GB, too little to pack an engine image or to build Dynamo.
PREFERRED_RESOURCES = {"cpus-per-task": "16", "mem": "60G"}
# The directives that a site may require of every job. Its other defaults are sized for a serving job.
_SITE_DIRECTIVES = ("account", "partition", "qos", "reservation", "constraint", "wckey")


def build_import_directives(cluster: ClusterConfig, job_directives: dict[str, str]) -> dict[str, str]:
    """Return the sbatch directives of an import job.

    `job_directives` are the serving job's, whose partition has the required architecture.
    """
    site = {"account": cluster.default_account, "partition": cluster.default_partition}
    site |= {"exclude": ",".join(cluster.exclude_nodes)}
    inherited = {**cluster.default_sbatch_directives, **job_directives}
    return {
        **_DEFAULT_DIRECTIVES,
        **{key: value for key, value in site.items() if value},
        **{key: inherited[key] for key in _SITE_DIRECTIVES if key in inherited},
        **cluster.import_sbatch,
    }


@dataclass(frozen=True)
class ImportRunner:
    """Cancelling `run_import` stops only the wait. The import continues, and a later request joins it."""

    request: ImportRequest
    report_progress: Callable[[str], None]
    login_node: LoginNode
    slurm: SlurmClient
    python: str
    sbatch: dict[str, str]

    async def run_import(self) -> None:
        status = await self._wait_until_unlocked()
        if not status.done and status.on_login:
            await self._run_on_login_node()
            status = await self._wait_until_unlocked()
        if not status.done and not status.on_login:
            await self._run_in_slurm_job()
            status = await self._wait_until_visible()
        if not status.done:
            raise ImageError(
                "is not in the cache, although its import succeeded",
                where=self.request.task.name,
                hint="Check that the compute nodes share the cluster's `images_dir`.",
            )

    async def _get_status(self) -> ImportStatus:
        return await self.login_node.call_function(get_import_status, self.request)

    async def _create_run_directory(self) -> ImportRunDirectory:
        name = await self.login_node.call_function(create_run_directory, self.request)
        return ImportRunDirectory.for_request(self.request, name)

    async def _wait_until_unlocked(self) -> ImportStatus:
        delays = iter(Backoff(0.1, factor=1.3, max_s=2))
        while not (status := await self._get_status()).done and status.holder:
            self.report_progress(status.holder)
            await asyncio.sleep(next(delays))
        return status

    async def _wait_until_visible(self) -> ImportStatus:
        deadline, delays = time.monotonic() + _VISIBILITY_TIMEOUT_S, iter(Backoff(0.1, factor=1.3, max_s=5))
        while not (status := await self._get_status()).done and time.monotonic() < deadline:
            await asyncio.sleep(next(delays))
        return status

    async def _run_on_login_node(self) -> None:
        run_directory = await self._create_run_directory()
        process = asyncio.create_task(
            self.login_node.run_module(
                _IMPORTER_MODULE, str(run_directory.path), "--detach", timeout_s=_IMPORT_TIMEOUT_S
            )
        )
        delays = iter(Backoff(0.1, factor=1.3, max_s=1))
        try:
            while not (await asyncio.wait([process], timeout=next(delays)))[0]:
                await self._forward_progress(run_directory)
        finally:
            process.cancel()
            await asyncio.wait([process])
        last_line = process.result().splitlines()[-1]
        await self._handle_outcome(
            run_directory, last_line.encode() if last_line else None, "the importing process was killed"
        )

    async def _run_in_slurm_job(self) -> None:
        job_id, run_directory = await self._submit_or_adopt_job()
        file_delays = iter(Backoff(0.1, factor=1.3, max_s=2))
        query_delays = iter(Backoff(1, factor=1.3, max_s=30))
        next_query_at, end_description = time.monotonic() + next(query_delays), None
        while (outcome := await self._read_outcome(run_directory)) is None and end_description is None:
            await self._forward_progress(run_directory)
            await asyncio.sleep(next(file_delays))
            if time.monotonic() >= next_query_at:
                end_description = await self._describe_job_end(job_id)
                next_query_at = time.monotonic() + next(query_delays)
        if outcome is None and (await self._get_status()).done:
            return  # another waiting process has removed the run directory
        await self._handle_outcome(run_directory, outcome, f"the import, Slurm job {job_id}, {end_description}")

    async def _submit_or_adopt_job(self) -> tuple[str, ImportRunDirectory]:
        """Submit an import job, or adopt one that this or another daemon has already submitted."""
        run_directory, delays = None, iter(Backoff(5, factor=1.3, max_s=60))
        while True:
            jobs = await self.slurm.list_jobs()
            if queued := next((job for job in (jobs or {}).values() if self._is_matching_import(job)), None):
                return queued.id, ImportRunDirectory.for_request(
                    self.request, queued.comment.removeprefix(IMPORT_TAG_PREFIX)
                )
            run_directory = run_directory or await self._create_run_directory()
            try:
                job_id = await self.slurm.submit_job(
                    f"exec {shlex.join([self.python, '-I', '-m', _IMPORTER_MODULE, str(run_directory.path)])}",
                    [await self._add_resources()],
                    tag=IMPORT_TAG_PREFIX + run_directory.path.name,
                    name="slurmserve-import",
                    output=str(run_directory.log_file),
                    cwd=self.request.root,
                    env=self.login_node.env,
                )
            except SubmitRefusedError as error:
                raise ImageError(
                    f"could not be imported. {error.what}",
                    where=self.request.task.name,
                    hint=f"{error.hint} The cluster's `import_sbatch` sets the import job's directives.".strip(),
                ) from error
            except (SubmitLimitError, SubmitUnknownError) as error:
                self.report_progress(error.what)
                await asyncio.sleep(next(delays))
            else:
                self.report_progress(f"queued as Slurm job {job_id}")
                return job_id, run_directory

    async def _add_resources(self) -> dict[str, str]:
        if any(key.startswith(("cpus-", "mem", "exclusive")) for key in self.sbatch):
            return self.sbatch
        try:
            await self.slurm.test_submission([PREFERRED_RESOURCES | self.sbatch], env=self.login_node.env)
        except SubmitRefusedError:
            return self.sbatch
        return PREFERRED_RESOURCES | self.sbatch

    def _is_matching_import(self, job: SlurmJob) -> bool:
        is_active = job.phase == "pending" or job.state == "RUNNING"
        name = re.fullmatch(IMPORT_TAG_PREFIX + RUN_NAME.pattern, job.comment)
        return is_active and name is not None and name["key"] == self.request.task.key

    async def _describe_job_end(self, job_id: str) -> str | None:
        jobs = await self.slurm.list_jobs()
        if jobs is None:
            return None
        job = jobs.get(job_id)
        if job is None or job.has_ended:
            return f"ended as {job.state}" if job else "has left the queue"
        if job.never_starts_hint:
            await self.slurm.cancel_jobs(job_id)
            raise ImageError(
                f"its import job would never start: {job.reason}",
                where=self.request.task.name,
                hint="Set directives that this site accepts in the cluster's `import_sbatch`.",
            )
        if job.phase == "pending":
            self.report_progress(f"queued as Slurm job {job_id} ({job.reason})")
        return None

    async def _read_outcome(self, run_directory: ImportRunDirectory) -> bytes | None:
        """List the directory first: unlike opening the file, that refreshes the NFS lookup cache."""
        with suppress(FileNotFoundError):
            if any(
                entry.name == run_directory.outcome_file.name
                for entry in await self.login_node.host.list_dir(run_directory.path)
            ):
                return await self.login_node.host.read_file(run_directory.outcome_file)
        return None

    async def _forward_progress(self, run_directory: ImportRunDirectory) -> None:
        with suppress(OSError):
            self.report_progress((await self.login_node.host.read_file(run_directory.progress_file)).decode())

    async def _handle_outcome(
        self, run_directory: ImportRunDirectory, outcome: bytes | None, missing_outcome_message: str
    ) -> None:
        if outcome is None:
            raise ImageError(
                missing_outcome_message,
                where=self.request.task.name,
                hint=f"See {run_directory.log_file}.",
                transient=True,
            )
        if fault := decode_json(outcome, ImportOutcome).fault:
            raise fault.to_error()
        with suppress(OSError):
            await self.login_node.host.remove_path(run_directory.path)
