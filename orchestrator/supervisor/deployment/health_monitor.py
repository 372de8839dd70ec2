"""Detects unresponsive nodes and frozen steps, and tracks when each step last made progress."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode, get_cause_properties
from orchestrator.model.plan import WORKER_ROLES, Step
from orchestrator.model.policy import JobPolicy
from orchestrator.model.records import replace
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.common.clock import get_loop_time
from orchestrator.supervisor.deployment.http_client_pool import HttpClientPool
from orchestrator.supervisor.deployment.log_watcher import LogWatcher
from orchestrator.supervisor.deployment.step_manager import INFRA_ROLES, StepManager
from orchestrator.supervisor.nodes.agent_client import AgentClient, StepActivity

_TICK_S = 1.0
_PING_INTERVAL_S = 2.0
# An overloaded server uses a whole core, and a deadlocked one almost none.
_BUSY_CORES = 0.1
# More than an idle process shows in a second.
_BUSY_TICKS, _BUSY_BYTES = 10, 1 << 20
# More than a server shows in a second while it only answers probes.
_BUSY_PAGE_FAULTS = 1000
_WAITING_SHARE = 0.5
_LOAD_SAMPLE_COUNT = 2
_NO_ACTIVITY = StepActivity(0, 0, 0, 0)


class HealthMonitor:
    """Timeouts are counted in ticks, so that a pause of the supervisor itself causes no failure."""

    def __init__(
        self,
        nodes: Sequence[AgentClient],
        steps: StepManager,
        log_watcher: LogWatcher,
        clients: HttpClientPool,
        policy: JobPolicy,
    ) -> None:
        self._nodes = nodes
        self._steps = steps
        self._log_watcher = log_watcher
        self._clients = clients
        self._policy = policy
        self._computed_at: dict[str, float] = {}
        self._read_at: dict[str, float] = {}
        self._compiled_at: dict[str, float] = {}
        self._memory_activity_at: dict[str, float] = {}
        self._activity: dict[str, StepActivity] = {}
        self._unresponsive_since: dict[str, float | None] = {}
        """For each step whose server has ever responded: the loop time since which it has not, or None."""

    def is_stopped(self, step: Step) -> bool:
        """Whether one of the step's processes is stopped by a signal."""
        return any(self._nodes[node].activity.get(step.name, _NO_ACTIVITY).stopped for node in step.nodes)

    def get_last_progress_time(self, names: Iterable[str], *, include_cpu: bool) -> float:
        """Return when any of the steps last logged, read data, ran a compiler or, with `include_cpu`, used the CPU."""
        timestamp_tables = (
            self._log_watcher.output_at,
            self._read_at,
            self._compiled_at,
            self._computed_at if include_cpu else {},
        )
        return max((times.get(name, 0.0) for name in names for times in timestamp_tables), default=0.0)

    def get_last_batch_time(self, names: Iterable[str]) -> float:
        """Return when one of the steps `names` last logged that its engine had run a batch."""
        return max(self._log_watcher.batch_at.get(name, 0.0) for name in names)

    def get_last_compile_time(self) -> float:
        """Return when a worker last compiled a kernel. The request that first needs a kernel waits for it."""
        return max((self._log_watcher.compiled_at, *self._compiled_at.values()))

    def get_last_memory_activity_time(self, names: Iterable[str] | None = None) -> float:
        """Return when one of the worker steps `names`, by default any, last read data or touched new memory.

        A compiler inside an engine's process does both, and a rank that spins in a collective does neither.
        """
        times = self._memory_activity_at
        return max((times.get(name, 0.0) for name in names or times), default=0.0)

    async def describe_stops(self, since: float) -> list[str]:
        """Describe each serving step and client that was stopped at any moment after the Unix time `since`."""

        async def get_stops(node: AgentClient) -> list[tuple[str, float]]:
            stops = await node.call_method("get_latest_stops")
            window_s = time.time() - since
            return [(name, stop["duration_s"]) for name, stop in stops.items() if stop["age_s"] <= window_s]

        stops = dict(itertools.chain(*await asyncio.gather(*map(get_stops, self._nodes))))
        return [
            f"{name} was stopped (SIGSTOP or a debugger) for {duration_s:.1f} s"
            for name, duration_s in sorted(stops.items())
            if (step := self._steps.by_name.get(name)) is None or step.critical or step.role in WORKER_ROLES
        ]

    async def ping_server(self, step: Step, timeout_s: float) -> bool:
        """Return whether the server sends any HTTP response.

        `/live` does no work in Dynamo, and is a 404 elsewhere.
        """
        requested_at = get_loop_time()
        if await self._clients.request(f"{step.url}/live", timeout_s=timeout_s) is not None:
            self._unresponsive_since[step.name] = None
            return True
        if step.name in self._unresponsive_since and self._unresponsive_since[step.name] is None:
            self._unresponsive_since[step.name] = requested_at
        return False

    def has_responded(self, step: Step) -> bool:
        return step.name in self._unresponsive_since

    async def watch_nodes(self) -> None:
        """Run until cancelled. Raise AttemptError for an unresponsive node or a stopped step."""
        silent_ticks: Counter[str] = Counter()
        stopped_ticks: Counter[str] = Counter()
        while True:
            tick_started_at = get_loop_time()
            await asyncio.sleep(_TICK_S)
            for node in self._nodes:
                silent_ticks[node.name] = (
                    0 if (node.last_message_at or 0) >= tick_started_at else silent_ticks[node.name] + 1
                )
                if node.has_exited or silent_ticks[node.name] * _TICK_S >= max(self._policy.frozen_s, 5):
                    raise AttemptError(node.explain_silence())
            for step in (*self._steps.list_running(), *self._steps.client_steps):
                self._record_activity(step)
                stopped_ticks[step.name] = stopped_ticks[step.name] + 1 if self.is_stopped(step) else 0
                if step.critical and stopped_ticks[step.name] * _TICK_S >= self._policy.frozen_s:
                    raise self.report_stopped_step(step)

    async def watch_server(self, step: Step) -> None:
        """Run until cancelled. Raise AttemptError if the step's server neither responds, logs nor uses the CPU."""
        frozen_s = self._policy.frozen_s
        interval_s = min(_PING_INTERVAL_S, frozen_s / 4)
        while True:
            await asyncio.sleep(interval_s)
            if self._steps.get_status(step.name).state != "ready":
                self._unresponsive_since.pop(step.name, None)
                continue
            # Under a burst of connections a healthy server may take many seconds to answer.
            await self.ping_server(step, max(frozen_s - self._get_silence_s(step), interval_s))
            if self._get_silence_s(step) < frozen_s:
                continue
            # The second ping also keeps a pause of the supervisor itself from being attributed to the server.
            # One sample may miss a server that is starved of CPU time, or whose work ends just after the ping.
            for _ in range(_LOAD_SAMPLE_COUNT):
                has_answered, is_busy = await asyncio.gather(
                    self.ping_server(step, interval_s), self._is_busy(step, interval_s)
                )
                if has_answered or is_busy:
                    break
            silence_s = self._get_silence_s(step)
            timeout_s = max(self._policy.stall_s, frozen_s) if is_busy else frozen_s
            if silence_s >= timeout_s and self._steps.get_status(step.name).state == "ready":
                raise self._report_frozen_step(step, f"it has neither answered nor logged for {silence_s:.0f} s")

    async def find_frozen_infrastructure(self, cause: Cause) -> Cause:
        """Return a stopped etcd or NATS as the cause of a step's crash, or else `cause`.

        A step that cannot reach them exits long before `frozen_s` has elapsed.
        """
        if get_cause_properties(cause.code).is_step_crash and cause.role not in INFRA_ROLES:
            infra = [step for step in self._steps.list_running() if step.role in INFRA_ROLES]
            await asyncio.gather(*(self._nodes[n].refresh_activity(_TICK_S) for n in {step.nodes[0] for step in infra}))
            for step in filter(self.is_stopped, infra):
                return replace(self.report_stopped_step(step).cause, time=cause.time)
        return cause

    def report_stopped_step(self, step: Step) -> AttemptError:
        return self._report_frozen_step(step, "one of its processes has been stopped by a signal")

    def _report_frozen_step(self, step: Step, evidence: str) -> AttemptError:
        code = CauseCode.WORKER_FROZEN if step.role in WORKER_ROLES else CauseCode.STEP_FROZEN
        advice = f"Read {step.log} and its stacks in stacks/{step.name}.txt."
        self._steps.update_status(step.name, state="failed")
        return AttemptError(self._steps.build_cause(step.name, code, f"is frozen: {evidence}", advice))

    def _get_silence_s(self, step: Step) -> float:
        since = self._unresponsive_since.get(step.name)
        return 0.0 if since is None else get_loop_time() - max(since, self._log_watcher.output_at.get(step.name, 0))

    async def _is_busy(self, step: Step, duration_s: float) -> bool:
        """Whether the server uses the CPU, or waits for a CPU or a filesystem.

        Only the listening process counts, since an engine's other processes busy-wait even in a deadlock.
        """
        port, node = urlsplit(step.url or "").port, self._nodes[step.nodes[0]]
        load = await node.try_call(
            "measure_server_load", step=step.name, port=port, duration_s=duration_s, timeout_s=duration_s + 3
        )
        return bool(load and (load["cores"] >= _BUSY_CORES or load["waiting_share"] >= _WAITING_SHARE))

    def _record_activity(self, step: Step) -> None:
        parts = [self._nodes[node].activity.get(step.name, _NO_ACTIVITY) for node in step.nodes]
        current = StepActivity(*map(sum, zip(*parts, strict=True)))
        previous = self._activity.get(step.name, _NO_ACTIVITY)
        self._activity[step.name] = current
        if abs(current.cpu_ticks - previous.cpu_ticks) >= _BUSY_TICKS:
            self._computed_at[step.name] = get_loop_time()
        if abs(current.io_bytes - previous.io_bytes) >= _BUSY_BYTES:
            self._read_at[step.name] = get_loop_time()
        has_faulted = abs(current.page_faults - previous.page_faults) >= _BUSY_PAGE_FAULTS
        if step.role in WORKER_ROLES:
            activity_at = get_loop_time() if has_faulted else self._read_at.get(step.name, 0.0)
            self._memory_activity_at[step.name] = max(self._memory_activity_at.get(step.name, 0.0), activity_at)
        if current.compilers and step.role in WORKER_ROLES:
            self._compiled_at[step.name] = get_loop_time()
