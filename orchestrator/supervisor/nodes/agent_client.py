"""The supervisor's connection to the agent on each node."""

import asyncio
import contextlib
import itertools
import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.gpu.vendor import GpuReadings, GpuVendor
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.site import SiteSettings
from orchestrator.slurm.allocation import SlurmAllocation
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.common.clock import get_loop_time
from orchestrator.supervisor.common.waiting import wait_for_first

MAX_LINE_BYTES = 16 << 20
_REPLY_TIMEOUT_S = 120.0
# A site's prolog runs on a node before the job's first step there, and may test the node for minutes.
_FIRST_REPLY_TIMEOUT_S = 900.0
_SENSOR_TIMEOUT_S = 10.0
_EXIT_TIMEOUT_S = 30.0
_RECENT_HEARTBEAT_S = 5.0
_LAUNCH_ERROR = re.compile(r"Task launch for .* failed on node|Application launch failed")


class StepActivity(NamedTuple):
    cpu_ticks: int
    io_bytes: int
    stopped: int
    compilers: int
    page_faults: int = 0


def build_node_failure(node: str, description: str) -> Cause:
    return Cause(
        code=CauseCode.NODE_FAILURE,
        cause=f"Node {node} {description}.",
        advice="The job needs other nodes. Ask the site's operators to look at this one.",
        retry="other-nodes",
        family="hardware",
        node=node,
        suspect_nodes=(node,),
    )


def build_unresponsive_cause(node: str) -> Cause:
    return build_node_failure(node, "has stopped answering: it is down, frozen or cut off")


class AgentClient:
    def __init__(self, name: str, process: asyncio.subprocess.Process, log_path: Path, log_offset: int) -> None:
        self.name = name
        self.last_message_at: float | None = None
        self.activity: dict[str, StepActivity] = {}
        self.gpu_ids: list[str] = []
        """The GPUs that Slurm gave the job here. On a shared node they need not start at 0."""
        self.gpu_vendor: GpuVendor | None = None
        self.addresses: list[str] = []
        """All of the node's host names and IP addresses."""
        self.containers: set[str] = set()
        """The identities of the shared containers that are unpacked and set up here."""
        self.is_lost = False
        """Whether the node is considered dead, so that no call waits for it."""
        self._process = process
        self._build_check_cause = partial(Cause, code=CauseCode.NODE_CHECK, node=name)
        self._log_path = log_path
        self._log_offset = log_offset
        self._request_ids = itertools.count()
        self._replies: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._listener = asyncio.create_task(self._read_messages())

    @property
    def has_exited(self) -> bool:
        return self._listener.done()

    def get_gpu_id(self, index: int) -> str:
        """Return the node's device id for the GPU at `index` in the plan."""
        return self.gpu_ids[index] if index < len(self.gpu_ids) else str(index)

    async def read_gpus(self, gpu_count: int) -> GpuReadings:
        """Return the readings by the plan's GPU index. They are empty if the node does not respond."""
        readings = await self.try_call("read_gpu_power", timeout_s=_SENSOR_TIMEOUT_S) or {}
        ids = {str(index): self.get_gpu_id(index) for index in range(gpu_count)}
        return {index: readings[id_] for index, id_ in ids.items() if id_ in readings}

    async def measure_clock_offset_s(self) -> float:
        """Return a lower bound on the difference between the node's clock and the supervisor's."""
        sent_at = time.time()
        node_time = await self.try_call("get_time", timeout_s=_SENSOR_TIMEOUT_S) or sent_at
        return max(0.0, sent_at - node_time, node_time - time.time())

    async def call_method(self, method: str, *, timeout_s: float | None = None, **arguments: Any) -> Any:
        """Call a method of `NodeAgent`. Raises AttemptError if it fails or times out."""
        assert self._process.stdin
        timeout_s = timeout_s or (_FIRST_REPLY_TIMEOUT_S if self.last_message_at is None else _REPLY_TIMEOUT_S)
        request_id = next(self._request_ids)
        reply = self._replies[request_id] = asyncio.get_running_loop().create_future()
        if not self.has_exited:
            request = json.dumps({"id": request_id, "method": method, "arguments": arguments})
            self._process.stdin.write(f"{request}\n".encode())
        try:
            await wait_for_first(reply, self._listener, timeout_s=timeout_s)
        finally:
            del self._replies[request_id]
        if not reply.done():
            if self.has_exited or get_loop_time() - (self.last_message_at or -math.inf) > _RECENT_HEARTBEAT_S:
                raise AttemptError(self.explain_silence())
            # The node is up, so the call is probably blocked on a shared resource, such as a filesystem.
            raise AttemptError(
                self._build_check_cause(
                    cause=f"Node {self.name} is up, but its `{method}` request took over {timeout_s:g} s.",
                    advice="Check that the shared filesystems respond on that node.",
                    retry="other-nodes",
                    family="transient",
                )
            )
        if error := reply.result().get("error"):
            raise AttemptError(
                self._build_check_cause(
                    cause=f"Node {self.name} could not be made ready ({method}): {error}",
                    advice="Check that node's network, its ports and its local disk.",
                    retry="other-nodes",
                    family="hardware",
                )
            )
        return reply.result()["result"]

    async def try_call(self, method: str, *, timeout_s: float, **arguments: Any) -> Any:
        """Like `call_method`, but return None on failure."""
        if not self.is_lost:
            with contextlib.suppress(AttemptError):
                return await self.call_method(method, timeout_s=timeout_s, **arguments)
        return None

    async def refresh_activity(self, timeout_s: float) -> None:
        """Update `activity`, which is otherwise up to a second old."""
        if activity := await self.try_call("measure_activity", timeout_s=timeout_s):
            self._update_activity(activity)

    def find_launch_error(self) -> str | None:
        """Return srun's error line if Slurm could not launch the agent, and otherwise None."""
        if self.last_message_at is not None or not self.has_exited:
            return None
        return next(filter(_LAUNCH_ERROR.search, self._read_log()), None)

    def explain_silence(self) -> Cause:
        """Return the cause for an agent that does not respond: it never started, or its node is unreachable."""
        if self.last_message_at is not None or not self.has_exited:
            return build_unresponsive_cause(self.name)
        if error := self.find_launch_error():
            return self._build_check_cause(
                cause=f"Slurm could not start a step on {self.name}: {error}",
                advice="Tell the site's administrators which node the line names.",
                retry="other-nodes",
                family="slurm",
                file=str(self._log_path),
            )
        lines = self._read_log() or ["it printed nothing"]
        return self._build_check_cause(
            cause=f"slurmserve's Python did not start on {self.name}: {lines[0]}",
            advice="Run `slurmserve cluster check`.",
            family="configuration",
            file=str(self._log_path),
        )

    async def close(self) -> None:
        """Close the connection, at which the agent kills the job's remaining processes and removes its files."""
        assert self._process.stdin
        self._process.stdin.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), 0 if self.is_lost else _EXIT_TIMEOUT_S)
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        self._listener.cancel()

    def _read_log(self) -> list[str]:
        """Return the log lines of this launch."""
        return self._log_path.read_bytes()[self._log_offset :].decode(errors="replace").strip().splitlines()

    def _update_activity(self, activity: dict[str, dict[str, int]]) -> None:
        self.activity = {step: StepActivity(**counts) for step, counts in activity.items()}

    async def _read_messages(self) -> None:
        assert self._process.stdout
        async for line in self._process.stdout:
            try:
                message = json.loads(line[line.index(b"{") :])
            except ValueError:
                continue  # A site's task prolog may print here.
            self.last_message_at = get_loop_time()
            if "activity" in message:
                self._update_activity(message["activity"])
            elif reply := self._replies.get(message.get("id")):
                reply.set_result(message)


async def start_agent(
    allocation: SlurmAllocation,
    index: int,
    *,
    site: SiteSettings,
    env: Mapping[str, str],
    arguments: Sequence[str],
    log_directory: Path,
) -> AgentClient:
    name = allocation.nodes[index]
    log_path = log_directory / f"{name}_agent.out"
    with log_path.open("ab") as log_file:
        log_offset = log_file.tell()
        process = await asyncio.create_subprocess_exec(
            *allocation.build_srun_argv(f"agent-{index}", [index], mpi="none"),
            # Unbound, the agent's affinity is the job's whole CPU set, which `node-cpus` checks.
            "--cpu-bind=none",
            *(site.python, "-I", "-m", "orchestrator.supervisor.agent", *arguments),
            env=env,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=log_file,
            limit=MAX_LINE_BYTES,
        )
    return AgentClient(name, process, log_path, log_offset)
