"""A typed client of the REST API. Its methods raise the same SlurmserveError subclasses as the daemon."""

import os
import ssl
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx
import msgspec

from orchestrator.client.transport import DEFAULT_HEADERS, RetryingTransport
from orchestrator.host import paths
from orchestrator.host.base import HostUnreachableError
from orchestrator.host.service_directory import ServiceDirectory
from orchestrator.model.cause import Cause
from orchestrator.model.errors import NotFoundError
from orchestrator.model.events import Event
from orchestrator.model.job import (
    INACTIVE_STATES,
    Collected,
    JobPage,
    JobView,
    LogChunk,
    LogFile,
    Quarantined,
    State,
    Submission,
    Submitted,
    SweepPage,
    SweepView,
)
from orchestrator.model.plan import Plan
from orchestrator.model.records import replace
from orchestrator.model.rest import DaemonInfo, EventPage, Listener, Revision
lazy from orchestrator.model.frontier import FrontierView, JobFacts
lazy from orchestrator.model.history import HistoryImport, RecordedRun, SeriesPage, SeriesView
lazy from orchestrator.model.logs import LogMatchPage

LONG_POLL_TIMEOUT_S = 30.0
LOG_POLL_INTERVAL_S = 0.2
_MAX_REFS_PER_REQUEST = 500
_MAX_MATCHES_PER_PAGE = 1000


class Client:
    """A `ref` is a job's id, a unique prefix of it, or a Slurm id. `refs` may name sweeps too."""

    def __init__(self, transport: RetryingTransport) -> None:
        self._transport = transport

    @classmethod
    def local(cls, home: Path | None = None, *, start: bool = True) -> Self:
        """Connect to this account's daemon on this machine. With `start`, start it whenever none is running."""
        directory = ServiceDirectory(home or paths.get_home_directory())
        # The socket carries no TLS, and loading the trust store would take longer than most commands do.
        socket = httpx.HTTPTransport(uds=directory.socket_address, verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        http = httpx.Client(transport=socket, base_url="http://localhost", headers=DEFAULT_HEADERS, trust_env=False)
        return cls(RetryingTransport(http, service_directory=directory if start else None))

    @classmethod
    def remote(cls, url: str, token: str, *, ca_file: Path | None = None) -> Self:
        """Connect to a daemon's TCP port. `ca_file` is for a certificate outside the system trust store."""
        http = httpx.Client(
            base_url=url,
            headers=DEFAULT_HEADERS | {"authorization": f"Bearer {token.strip()}"},
            verify=ssl.create_default_context(cafile=ca_file),
            # Plain HTTP is only used on loopback, and an HTTP proxy would see the token.
            trust_env=url.startswith("https:"),
        )
        return cls(RetryingTransport(http))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._transport.close()

    def submit(self, submission: Submission) -> Submitted:
        """Raises RefusedError when no variant is accepted; otherwise check `refused`."""
        key = submission.idempotency_key or os.urandom(16).hex()
        return self._send_json("POST", "/v1/jobs", replace(submission, idempotency_key=key), Submitted)

    def job(self, ref: str, *, after: int | None = None, wait_s: float = 0) -> JobView:
        """With `after`, wait up to `wait_s` until the job's revision differs from it."""
        return self._get_json(_build_job_path(ref), JobView, after=after, wait=wait_s)

    def jobs(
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
        filters = {"state": list(states), "sweep": sweep, "tag": tag, "cluster": cluster, "search": search}
        return self._get_json("/v1/jobs", JobPage, limit=limit, cursor=cursor, **filters)

    def select(self, refs: Sequence[str]) -> list[JobView]:
        batches = (
            list(refs[start : start + _MAX_REFS_PER_REQUEST]) for start in range(0, len(refs), _MAX_REFS_PER_REQUEST)
        )
        jobs_by_id = {
            job.job: job for ref in batches for job in self._get_json("/v1/selection", list[JobView], ref=ref)
        }
        return list(jobs_by_id.values())

    def watch(self, refs: Sequence[str]) -> Iterator[list[JobView]]:
        """Yield the jobs now and whenever they may have changed, until all have ended or are held."""
        revision = self._get_json("/v1/revision", Revision).revision
        jobs = {job.job: job for job in self.select(refs)}
        query_duration_s = 0.0
        while True:
            yield list(jobs.values())
            active_ids = [name for name, job in jobs.items() if job.state not in INACTIVE_STATES]
            if not active_ids:
                return
            # Throttle in proportion to the query time: a large sweep changes constantly and would load the daemon.
            time.sleep(max(0.05, min(5 * query_duration_s, 2)))
            revision = self._get_json("/v1/revision", Revision, after=revision, wait=LONG_POLL_TIMEOUT_S).revision
            started = time.monotonic()
            jobs |= {job.job: job for job in self.select(active_ids)}
            if all(job.state in INACTIVE_STATES for job in jobs.values()):
                # An inactive job may have been retried since it was last read.
                jobs = {job.job: job for job in self.select(list(jobs))}
            query_duration_s = time.monotonic() - started

    def wait(self, refs: Sequence[str]) -> list[JobView]:
        """Return the jobs once each has ended or is held."""
        for jobs in self.watch(refs):  # noqa: B007
            pass
        return jobs

    def cancel(self, refs: Sequence[str]) -> list[JobView]:
        return self._send_json("POST", "/v1/selection/cancel", {"refs": refs}, list[JobView])

    def retry(self, refs: Sequence[str]) -> list[JobView]:
        return self._send_json("POST", "/v1/selection/retry", {"refs": refs}, list[JobView])

    def events(self, ref: str, *, after: int = 0, wait_s: float = 0) -> tuple[Event, ...]:
        return self._get_json(_build_job_path(ref, "events"), EventPage, after=after, wait=wait_s).events

    def logs(self, ref: str, *, attempt: int | None = None) -> list[LogFile]:
        return self._get_json(_build_job_path(ref, "logs"), list[LogFile], attempt=attempt)

    def read_log(
        self,
        ref: str,
        name: str,
        *,
        attempt: int | None = None,
        offset: int = 0,
        limit: int | None = None,
        line: int | None = None,
    ) -> LogChunk:
        """`name` is a step or a file. A negative offset counts from the end."""
        return self._get_json(
            _build_job_path(ref, "logs", name), LogChunk, attempt=attempt, offset=offset, limit=limit, line=line
        )

    def search_logs(
        self,
        ref: str,
        pattern: str,
        *,
        names: Sequence[str] = (),
        attempt: int | None = None,
        regex: bool = False,
        ignore_case: bool = False,
        cursor: str | None = None,
    ) -> LogMatchPage:
        """Return a page of the lines that match. By default, all logs of all attempts are searched."""
        options = {"regex": regex, "ignore_case": ignore_case, "cursor": cursor, "limit": _MAX_MATCHES_PER_PAGE}
        path = _build_job_path(ref, "log-matches")
        return self._get_json(path, LogMatchPage, pattern=pattern, name=list(names), attempt=attempt, **options)

    def follow_log(self, ref: str, name: str) -> Iterator[str]:
        """Yield a log's text as it is written, from when the file appears until its attempt ends."""
        attempt, offset = None, 0
        while True:
            is_inactive = self.job(ref).state in INACTIVE_STATES
            try:
                chunk = self.read_log(ref, name, attempt=attempt, offset=offset)
            except (NotFoundError, HostUnreachableError) as error:
                if is_inactive and isinstance(error, NotFoundError):
                    raise
                time.sleep(LOG_POLL_INTERVAL_S)
                continue
            attempt, offset = chunk.attempt, chunk.next_offset
            if chunk.text:
                yield chunk.text
            if chunk.complete:
                return
            if not chunk.text or offset >= chunk.size:
                time.sleep(LOG_POLL_INTERVAL_S)

    def result(self, ref: str, point: str) -> dict[str, Any]:
        """Return a point's complete result file. Its verdict and metrics are in `JobView.points`."""
        return self._get_json(_build_job_path(ref, "results", point), dict[str, Any])

    def get_frontier(
        self,
        refs: Sequence[str],
        *,
        goals: Sequence[str] = (),
        x: str | None = None,
        y: str | None = None,
        price: float | None = None,
    ) -> FrontierView:
        """Return the points with their frontier, and the one with the best `y` that meets `goals`."""
        return self._get_json("/v1/frontier", FrontierView, ref=list(refs), goal=list(goals), x=x, y=y, price=price)

    def read_facts(self, refs: Sequence[str]) -> dict[str, JobFacts]:
        """Return the flattened provenance of each job, by its id."""
        return self._get_json("/v1/provenance", dict[str, JobFacts], ref=list(refs))

    def why(self, ref: str) -> Cause | None:
        cause: Cause | None = msgspec.json.decode(
            self._transport.send_request("GET", _build_job_path(ref, "why"), {}), type=Cause | None
        )
        return cause

    def plan(self, ref: str) -> Plan:
        return self._get_json(_build_job_path(ref, "plan"), Plan)

    def sweep(self, ref: str) -> SweepView:
        return self._get_json(f"/v1/sweeps/{_quote_segment(ref)}", SweepView)

    def sweeps(self, *, limit: int = 50, cursor: str | None = None) -> SweepPage:
        return self._get_json("/v1/sweeps", SweepPage, limit=limit, cursor=cursor)

    def list_history(self, *, search: str = "", limit: int = 50, cursor: str | None = None) -> SeriesPage:
        return self._get_json("/v1/history", SeriesPage, search=search, limit=limit, cursor=cursor)

    def get_series(self, run: str, *, measure: str | None = None, limit: int | None = None) -> SeriesView:
        """Return the series that `run` belongs to."""
        return self._get_json(f"/v1/history/{_quote_segment(run)}", SeriesView, measure=measure, limit=limit)

    def import_history(
        self, runs: Sequence[RecordedRun], *, cluster: str | None, cwd: str, env: Mapping[str, str]
    ) -> HistoryImport:
        body = {"runs": runs, "cluster": cluster, "cwd": cwd, "env": env}
        return self._send_json("POST", "/v1/history", body, HistoryImport)

    def attach(self, cluster: str | None, *, cwd: str, env: Mapping[str, str]) -> None:
        """Register a cluster's jobs directory with the daemon."""
        self._transport.send_request("POST", "/v1/clusters", {}, {"cluster": cluster, "cwd": cwd, "env": env})

    def nodes(self) -> list[Quarantined]:
        return self._get_json("/v1/nodes", list[Quarantined])

    def quarantine(
        self,
        nodes: Sequence[str],
        *,
        reason: str,
        for_s: float | None = None,
        cluster: str | None = None,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
    ) -> list[Quarantined]:
        where = {"cluster": cluster, "cwd": cwd, "env": env or {}}
        body = {"nodes": nodes, "reason": reason, "for_s": for_s, **where}
        return self._send_json("POST", "/v1/nodes", body, list[Quarantined])

    def clear_nodes(
        self,
        nodes: Sequence[str] = (),
        *,
        cluster: str | None = None,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
    ) -> list[Quarantined]:
        """End the quarantine of `nodes`, or of all nodes if it is empty."""
        body = {"nodes": nodes, "cluster": cluster, "cwd": cwd, "env": env or {}}
        return self._send_json("POST", "/v1/nodes/clear", body, list[Quarantined])

    def gc(self, *, older_than_s: float, results: bool = False, dry_run: bool = False) -> Collected:
        body = {"older_than_s": older_than_s, "results": results, "dry_run": dry_run}
        return self._send_json("POST", "/v1/gc", body, Collected)

    def info(self) -> DaemonInfo:
        return self._get_json("/v1/daemon", DaemonInfo)

    def listen(self, listener: Listener) -> DaemonInfo:
        return self._send_json("PUT", "/v1/daemon/listener", listener, DaemonInfo)

    def _get_json[T](self, path: str, response_type: type[T], **query: object) -> T:
        return msgspec.json.decode(self._transport.send_request("GET", path, query), type=response_type)

    def _send_json[T](self, method: str, path: str, body: object, response_type: type[T]) -> T:
        return msgspec.json.decode(self._transport.send_request(method, path, {}, body), type=response_type)


def _build_job_path(*parts: str) -> str:
    return "/v1/jobs/" + "/".join(map(_quote_segment, parts))


def _quote_segment(text: str) -> str:
    # Escape dots too: httpx would normalize a `..` segment.
    return quote(text, safe="", errors="surrogateescape").replace(".", "%2E")
