"""Has each node read its workers' weights into the page cache while they start."""

import asyncio
import os

from orchestrator.model.bring_up import WeightPrefetchPlan, WeightPrefetchStatus
from orchestrator.model.codec import to_builtins
from orchestrator.model.plan import WORKER_ROLES, Plan
from orchestrator.model.records import replace
from orchestrator.supervisor.deployment.step_manager import StepManager

# These bound the requests that one job has outstanding on the shared filesystem.
_MAX_NODE_THREADS = 32
_MAX_JOB_THREADS = 256
_POLL_INTERVAL_S = 0.5
_CALL_TIMEOUT_S = 5.0
_PHASES_AFTER_LOADING = ("graph_capture", "registration")
# These steps may mount the model's filesystem, empty the page cache, or create the copy that is loaded.
_PREREQUISITE_ROLES = ("host-setup", "stage")


class WeightPrefetcher:
    """No method raises: without a prefetch, the engine reads the weights itself."""

    def __init__(self, plan: Plan, steps: StepManager) -> None:
        self._plan = plan
        self._nodes = steps.nodes
        self._steps = steps
        self._statuses: dict[int, WeightPrefetchStatus] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._stop_requested = asyncio.Event()

    def start(self) -> None:
        self._steps.status_writer.update_status(weight_prefetches=())
        self._tasks = [asyncio.create_task(self._prefetch_on_node(each)) for each in self._plan.weight_prefetches]

    async def stop(self) -> None:
        """Return once no node starts another read."""
        self._stop_requested.set()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _prefetch_on_node(self, prefetch: WeightPrefetchPlan) -> None:
        steps = [step for step in self._plan.steps if prefetch.node in step.nodes]
        workers = [step.name for step in steps if step.role in WORKER_ROLES]
        while any(self._steps.get_status(s.name).ended_at is None for s in steps if s.role in _PREREQUISITE_ROLES):
            if await self._wait_for_stop():
                return
        await self._run_pass(prefetch, workers)
        first = self._statuses.get(prefetch.node)
        if not first or first.state != "complete" or any(self._has_begun(name, "weights") for name in workers):
            return
        # Unpacking and imports can take minutes, in which the kernel may evict pages that nothing has mapped.
        while not any(self._has_begun(name, "init", "weights") for name in workers):
            if await self._wait_for_stop():
                return
        if first.resident_bytes is not None:
            await self._run_pass(prefetch, workers)

    async def _run_pass(self, prefetch: WeightPrefetchPlan, workers: list[str]) -> None:
        agent, earlier = self._nodes[prefetch.node], self._statuses.get(prefetch.node)
        # A model that only the nodes can download is known by its repository id.
        if not (sources := [to_builtins(each) for each in prefetch.sources if os.path.isabs(each.directory)]):
            return
        await agent.try_call(
            "start_prefetch",
            timeout_s=_CALL_TIMEOUT_S,
            sources=sources,
            reserved_bytes=prefetch.reserved_bytes,
            thread_count=max(min(_MAX_NODE_THREADS, _MAX_JOB_THREADS // len(self._plan.weight_prefetches)), 1),
        )
        should_stop = False
        while not should_stop:
            should_stop = await self._wait_for_stop()
            should_stop |= all(self._has_begun(name, *_PHASES_AFTER_LOADING) for name in workers)
            if not (fields := await agent.try_call("poll_prefetch", timeout_s=_CALL_TIMEOUT_S, stop=should_stop)):
                continue
            status = WeightPrefetchStatus(node=agent.name, **fields)
            self._statuses[prefetch.node] = (
                replace(earlier, read_bytes=earlier.read_bytes + status.read_bytes) if earlier else status
            )
            statuses = tuple(self._statuses[node] for node in sorted(self._statuses))
            self._steps.status_writer.update_status(weight_prefetches=statuses)
            should_stop |= status.state != "reading"

    def _has_begun(self, step_name: str, *phases: str) -> bool:
        return any(span.phase in phases for span in self._steps.get_status(step_name).timeline)

    async def _wait_for_stop(self) -> bool:
        """Wait for one poll interval at most, and return whether `stop` has been called."""
        try:
            return await asyncio.wait_for(self._stop_requested.wait(), _POLL_INTERVAL_S)
        except TimeoutError:
            return False
