"""The daemon's interface for the REST API. It constructs the other components and delegates to them."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.daemon.dispatch.job_dispatcher import JobDispatcher
from orchestrator.daemon.dispatch.job_persister import JobPersister
from orchestrator.daemon.dispatch.store_manager import JobStoreManager
from orchestrator.daemon.garbage_collection import collect_garbage
from orchestrator.daemon.history.history_service import HistoryService
from orchestrator.daemon.lifecycle.job_coordinator import JobCoordinator
from orchestrator.daemon.lifecycle.job_runner import RunnerContext
from orchestrator.daemon.quarantine_service import QuarantineService
from orchestrator.daemon.queries.damage_inspector import DamageInspector
from orchestrator.daemon.queries.log_lines import LineIndexCache, read_lines
from orchestrator.daemon.queries.log_reader import AttemptLogReader, read_last_report, read_result
from orchestrator.daemon.queries.log_search import LogQuery, search_logs
from orchestrator.daemon.queries.provenance_reader import ProvenanceReader
from orchestrator.daemon.queries.views import build_job_page, build_job_view, build_sweep_page, build_sweep_view
from orchestrator.daemon.scheduling.scheduler_control import SchedulerControl
from orchestrator.daemon.scheduling.slurm_poller import SlurmPollerPool
from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.state.tracked_job import TrackedJob, save_jobs
from orchestrator.daemon.storage.daemon_discovery import require_no_other_daemon
from orchestrator.daemon.storage.damage_registry import list_local_backups
from orchestrator.daemon.storage.job_index import JobFilter, JobIndex, LabelKind
from orchestrator.daemon.storage.job_store import IO_ERRORS, JobStoreCatalog, translate_storage_errors
from orchestrator.daemon.storage.store_lock import HEARTBEAT_INTERVAL_S
from orchestrator.daemon.submission.cluster_registry import ClusterRegistry
from orchestrator.daemon.submission.submission_service import SubmissionService
from orchestrator.daemon.tasks import BackgroundTaskSet
from orchestrator.daemon.timeouts import DaemonTimeouts
from orchestrator.host.base import Host
from orchestrator.model.cause import Cause
from orchestrator.model.errors import ConflictError
from orchestrator.model.events import Event
from orchestrator.model.frontier import JobFacts
from orchestrator.model.history import HistoryImport, RecordedRun
from orchestrator.model.job import (
    FINAL_STATES,
    INACTIVE_STATES,
    STATE_TRANSITIONS,
    Collected,
    DamagedFile,
    JobPage,
    JobView,
    LogChunk,
    LogFile,
    Quarantined,
    State,
    Stats,
    Submission,
    Submitted,
    SweepPage,
    SweepView,
)
from orchestrator.model.logs import LogLines, LogMatchPage
from orchestrator.model.masking import mask_record
from orchestrator.model.plan import Plan
from orchestrator.model.records import replace

_CANCEL_TIMEOUT_S = 5.0
_MAX_RETAINED_JOBS = 1024
_RETRIABLE_STATES: frozenset[State] = frozenset(
    state for state in INACTIVE_STATES if "queued" in STATE_TRANSITIONS[state]
)


class Daemon:
    """Serves jobs inside its `async with` block. Leaving the block does not affect running jobs.

    A `ref` is a job id, a unique prefix of one, or a Slurm job id. `refs` may also contain sweep ids.
    Secrets are masked in every result, and every failure is a SlurmserveError.
    """

    def __init__(self, home: Path, timeouts: DaemonTimeouts | None = None) -> None:
        self.home = home
        self._timeouts = timeouts or DaemonTimeouts()
        # The registry references ended jobs weakly, and a report or a page selects the same jobs several times.
        self._retained_jobs = deque[TrackedJob](maxlen=_MAX_RETAINED_JOBS)

    async def __aenter__(self) -> Self:
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._index = JobIndex.open(self.home)
        self._stores = JobStoreCatalog(self.home, self._index)
        try:
            await require_no_other_daemon(self.home, [store.key for store in self._stores])
        except ConflictError:
            self._index.close()
            raise
        self._create_components()
        # An unreachable SSH host must not delay the start.
        await asyncio.gather(*(self._store_manager.renew_lock(store) for store in self._stores if store.host.is_local))
        for store in self._stores:
            if not store.host.is_local:
                self._tasks.create_task(self._store_manager.renew_lock(store))
        self._dispatcher.start()
        self._tasks.create_task(self._run_maintenance_loop())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._tasks.cancel_all()
        await save_jobs([job for job in self._registry.active_jobs.values() if not job.is_saved])
        await self._stores.close()
        self.history.close()
        self._index.close()

    async def submit_jobs(self, submission: Submission) -> Submitted:
        """A refused variant does not stop the others. The submission continues if the caller is cancelled."""
        return await asyncio.shield(self._tasks.create_task(self._submissions.submit_jobs(submission)))

    async def attach_cluster(self, cluster: str | None, *, cwd: str = "", env: Mapping[str, str] | None = None) -> None:
        """Serve the jobs directory of `cluster` from now on. A submission does so implicitly."""
        store = (await self._clusters.open_cluster(cluster, cwd, env or {})).store
        with translate_storage_errors(store.path):
            self._registry.evict_jobs(await store.scanner.scan_ended())

    async def get_job(self, ref: str, *, after: int | None = None, wait_s: float = 0.0) -> JobView:
        """If `after` is given, first wait up to `wait_s` for the job's revision to differ from it."""
        job = self._registry.resolve_job(ref)
        await self._registry.wait_for_change(job, after, wait_s)
        if after is None:
            await self._inspector.verify_job(job)
        report = None
        if job.record.state in INACTIVE_STATES and job.store.is_served:
            with contextlib.suppress(*IO_ERRORS):
                report = await read_last_report(job)
        return build_job_view(job, report)

    async def select_jobs(self, refs: Sequence[str]) -> list[JobView]:
        return [build_job_view(job) for job in self._select_and_retain_jobs(refs)]

    async def list_jobs(
        self,
        *,
        states: Sequence[State] = (),
        sweep: str | None = None,
        tag: str | None = None,
        cluster: str | None = None,
        search: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> JobPage:
        """`search` matches a substring of the id, the name, the recipe's path or the variant."""
        job_filter = replace(self._build_filter(sweep, search, tag), states=states, cluster=cluster)
        return build_job_page(self._registry, job_filter, limit=limit, cursor=cursor)

    async def count_jobs(self, *, sweep: str | None = None, search: str | None = None) -> dict[str, int]:
        """Return the number of matching jobs in each state."""
        job_filter = self._build_filter(sweep, search)
        return {state: self._index.count_jobs(replace(job_filter, states=[state])) for state in STATE_TRANSITIONS}

    async def wait_for_revision(self, after: int, *, wait_s: float) -> int:
        """Wait up to `wait_s` for any job to change after the page revision `after`. Return the current one."""
        tracker = self._registry.tracker
        await self._registry.wait_until(lambda: tracker.revision != after, wait_s)
        return tracker.revision

    async def cancel_jobs(self, refs: Sequence[str]) -> list[JobView]:
        """Cancel the jobs that have not ended, and wait a few seconds for them to stop."""
        jobs = self._registry.select_jobs(refs)
        unfinished = [job for job in jobs if job.record.state not in FINAL_STATES]
        for job in unfinished:
            job.store.require_served()
        for job in unfinished:
            self._coordinator.cancel_job(job)
        await save_jobs(unfinished)
        await self._registry.wait_until(
            lambda: not any(job.record.stop_request for job in unfinished), _CANCEL_TIMEOUT_S
        )
        return [build_job_view(job) for job in jobs]

    async def retry_jobs(self, refs: Sequence[str]) -> list[JobView]:
        """Queue the failed, cancelled and held jobs again. Their finished points are kept."""
        selected = self._registry.select_jobs(refs)
        jobs = [job for job in selected if job.record.state in _RETRIABLE_STATES and job.record.is_managed]
        if not jobs:
            states = ", ".join(sorted({job.record.state for job in selected}))
            hint = "Only a failed, cancelled or held job can be retried, and none that `apply` submitted."
            raise ConflictError(f"there is nothing to retry ({states})", hint=hint)
        for job in jobs:
            job.store.require_served()
        for job in jobs:
            self._coordinator.retry_job(job)
        await save_jobs(jobs)
        return [build_job_view(job) for job in jobs]

    async def read_events(self, ref: str, *, after: int = 0, wait_s: float = 0.0) -> list[Event]:
        """Return the events with a `seq` above `after`. For an active job, wait up to `wait_s` for one."""
        job, deadline = self._registry.resolve_job(ref), time.monotonic() + wait_s
        while True:
            record = job.record
            if job.store.is_served:
                await job.try_save()
            with translate_storage_errors(job.directory.path):
                events = await job.event_log.read_events(after)
            if events or record.state in INACTIVE_STATES or (remaining_s := deadline - time.monotonic()) <= 0:
                return events
            await self._registry.wait_for_change(job, record.revision, remaining_s)

    async def list_logs(self, ref: str, *, attempt: int | None = None) -> list[LogFile]:
        """List the logs and result files of `attempt`, by default the latest."""
        job = self._registry.resolve_job(ref)
        with translate_storage_errors(job.directory.path):
            return await AttemptLogReader(job, attempt).list_files() if job.record.attempts or attempt else []

    async def read_log(
        self,
        ref: str,
        name: str,
        *,
        attempt: int | None = None,
        offset: int = 0,
        limit: int = 1 << 20,
        line: int | None = None,
    ) -> LogChunk:
        """`name` is a file name or a step name. A negative `offset` counts from the end. `line` overrides it."""
        job = self._registry.resolve_job(ref)
        with translate_storage_errors(job.directory.path):
            return await AttemptLogReader(job, attempt).read_chunk(name, offset=offset, limit=limit, line=line)

    async def read_log_lines(
        self, ref: str, name: str, *, attempt: int | None = None, line: int | None = None, count: int = 500
    ) -> LogLines:
        """Return up to `count` whole lines from `line` on. If it is None or beyond the end, return the last ones."""
        job = self._registry.resolve_job(ref)
        with translate_storage_errors(job.directory.path):
            log = await AttemptLogReader(job, attempt).open_log(name)
            return await read_lines(log, self._line_indexes, line=line, count=count)

    async def stream_log(self, ref: str, name: str, *, attempt: int | None = None) -> tuple[int, AsyncIterator[bytes]]:
        """Return the current size of a log, and its masked bytes up to that size."""
        job = self._registry.resolve_job(ref)
        with translate_storage_errors(job.directory.path):
            log = await AttemptLogReader(job, attempt).open_log(name)
        return log.size, log.iterate_masked_blocks()

    async def search_logs(self, ref: str, query: LogQuery) -> LogMatchPage:
        job = self._registry.resolve_job(ref)
        with translate_storage_errors(job.directory.path):
            return await search_logs(job, query)

    async def read_facts(self, refs: Sequence[str]) -> dict[str, JobFacts]:
        """Return the flattened provenance of each job, by its id."""
        return await self._provenance.read_facts(self._registry.select_jobs(refs))

    async def select_jobs_with_facts(self, refs: Sequence[str]) -> list[tuple[JobView, JobFacts]]:
        """Like `select_jobs` followed by `read_facts`, but decodes each job's record once."""
        jobs = self._select_and_retain_jobs(refs)
        views = [build_job_view(job) for job in jobs]
        facts = await self._provenance.read_facts(jobs)
        return [(view, facts[view.job]) for view in views]

    async def import_history(
        self, runs: Sequence[RecordedRun], cluster: str | None, *, cwd: str = "", env: Mapping[str, str] | None = None
    ) -> HistoryImport:
        store = (await self._clusters.open_cluster(cluster, cwd, env or {})).store
        return await self.history.recorder.import_runs(store, runs)

    async def read_result(self, ref: str, point: str) -> bytes:
        """Return the whole result file of `point`."""
        job = self._registry.resolve_job(ref)
        with translate_storage_errors(job.directory.path):
            return await read_result(job, point)

    async def read_plan(self, ref: str) -> Plan:
        job = self._registry.resolve_job(ref)
        with translate_storage_errors(job.directory.path):
            return mask_record((await job.files.read_spec()).plan, await job.files.get_redactor())

    async def get_cause(self, ref: str) -> Cause | None:
        """Return the cause of the job's failure. During a retry, it is that of the previous attempt."""
        return self._registry.resolve_job(ref).record.cause

    async def get_sweep(self, ref: str) -> SweepView:
        return build_sweep_view(self._registry, self._registry.resolve_sweep(ref))

    async def list_sweeps(self, *, limit: int = 50, cursor: str | None = None) -> SweepPage:
        return build_sweep_page(self._registry, limit=limit, cursor=cursor)

    async def list_quarantined_nodes(self) -> list[Quarantined]:
        return self._quarantine.list_entries()

    async def quarantine_nodes(
        self,
        nodes: Sequence[str],
        *,
        reason: str,
        for_s: float | None = None,
        cluster: str | None = None,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
    ) -> list[Quarantined]:
        """Each of `nodes` may be a Slurm host list."""
        context = await self._clusters.open_cluster(cluster, cwd, env or {})
        return await self._quarantine.add_nodes(context, nodes, reason=reason, for_s=for_s)

    async def clear_nodes(
        self,
        nodes: Sequence[str] = (),
        *,
        cluster: str | None = None,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
    ) -> list[Quarantined]:
        """Remove `nodes` from the quarantine, or all nodes if it is empty. Return the removed entries."""
        return await self._quarantine.clear_nodes(nodes, cluster=cluster, cwd=cwd, env=env or {})

    async def collect_garbage(self, *, older_than_s: float, results: bool = False, dry_run: bool = False) -> Collected:
        """Remove the logs of jobs that ended over `older_than_s` ago. With `results`, remove those jobs."""
        with translate_storage_errors(self.home):
            for store in self._stores:
                if store.host.is_local and not dry_run:
                    await self._store_manager.remove_if_deleted(store)
            return await collect_garbage(
                self._registry, self.history.recorder, older_than_s=older_than_s, results=results, dry_run=dry_run
            )

    async def list_clusters(self) -> list[tuple[ClusterConfig, Host]]:
        """Return the clusters in use, each with the profile of its latest job or request."""
        return await self._clusters.list_clusters()

    async def list_damaged_files(self) -> list[DamagedFile]:
        return [
            *list_local_backups(self.home),
            *await self._inspector.list_damaged_files(),
            *self.history.recorder.list_damaged_files(),
        ]

    async def get_stats(self) -> Stats:
        allocations = self._pollers.list_allocations()
        return Stats(
            jobs={str(state): 0 for state in STATE_TRANSITIONS} | self._index.count_by_state(),
            allocations=len(allocations),
            nodes=sum(allocation.node_count for allocation in allocations),
            quarantined=len(self._quarantine.list_entries()),
            slurm_queries=sum(poller.query_count for poller in self._pollers),
            slurm_query_failures=sum(poller.failure_count for poller in self._pollers),
            retries=self._coordinator.retry_count,
            webhook_failures=self._persister.webhooks.failure_count,
            roots={store.key: store.problem or "ok" for store in self._stores},
        )

    def _build_filter(self, sweep: str | None, search: str | None, tag: str | None = None) -> JobFilter:
        labels: list[tuple[LabelKind, str]] = [("sweep", self._registry.resolve_sweep(sweep))] if sweep else []
        labels += [("tag", tag)] if tag else []
        return JobFilter(labels=labels, search=search and search.strip())

    def _create_components(self) -> None:
        """Construct the layers from the bottom up. Each receives only components of its own or a lower layer."""
        self._tasks = tasks = BackgroundTaskSet()
        self._registry = registry = JobRegistry(self._index, self._stores)
        self._inspector = DamageInspector(self._stores, registry)
        self._provenance = ProvenanceReader()
        self.history = HistoryService(self.home, self._stores, registry, self._provenance, tasks)
        self._line_indexes = LineIndexCache()
        control = SchedulerControl()
        self._pollers = SlurmPollerPool(tasks, control, self._timeouts)
        self._coordinator = JobCoordinator(registry)
        context = RunnerContext(
            registry=registry, coordinator=self._coordinator, control=control, timeouts=self._timeouts
        )
        self._persister = JobPersister(registry, tasks, self.history.recorder)
        self._dispatcher = JobDispatcher(context, self._pollers, self._persister, tasks)
        self._store_manager = JobStoreManager(self._stores, self._index, self._dispatcher)
        self._clusters = ClusterRegistry(self._store_manager, registry, self._pollers)
        self._submissions = SubmissionService(self._clusters, registry, self._dispatcher, self._coordinator)
        self._quarantine = QuarantineService(self._stores, self._clusters, self._dispatcher)

    def _select_and_retain_jobs(self, refs: Sequence[str]) -> list[TrackedJob]:
        jobs = self._registry.select_jobs(refs)
        self._retained_jobs += jobs
        return jobs

    async def _run_maintenance_loop(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)
            for store in self._stores:
                if not store.claim_mutex.locked():
                    self._tasks.create_task(self._store_manager.renew_lock(store))
            self._persister.retry_incomplete()
            self.history.start_update()
