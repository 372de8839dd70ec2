"""Runs a plan's steps, each as early as its dependencies allow, and reports their failures."""

import asyncio
import json
import os
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from orchestrator.host.files import replace_file
from orchestrator.model.attempt import StepStatus
from orchestrator.model.backoff import Backoff
from orchestrator.model.bring_up import BringUpPhase
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.codec import FORMAT
from orchestrator.model.plan import WORKER_ROLES, Plan, Step, WorkerPlan
from orchestrator.model.records import replace
from orchestrator.slurm.allocation import NODE_FAILURE
from orchestrator.slurm.containers.launch import find_startup_error
from orchestrator.slurm.containers.sharing import CREATOR_ROLE, identify_container
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.common.status_writer import StatusWriter
from orchestrator.supervisor.common.waiting import poll_until, wait_for_first
from orchestrator.supervisor.deployment.compile_caches import CompileCaches
from orchestrator.supervisor.deployment.http_client_pool import HttpClientPool
from orchestrator.supervisor.deployment.phase_timeline import PhaseTimeline
from orchestrator.supervisor.deployment.step_launcher import StepLauncher, StepProcess, has_setup_marker
from orchestrator.supervisor.deployment.step_probes import run_probe
from orchestrator.supervisor.nodes.agent_client import build_node_failure

_TAIL_BYTES = 16_384
# enroot holds a lock on the container through its hooks, and a start waits only 30 s for it.
_ROOTFS_LOCK = "Could not acquire rootfs lock"
_MAX_LOCK_RETRIES = 8
_TEARDOWN_TIMEOUT_S = 300.0
INFRA_ROLES = ("etcd", "nats")


def _describe_exit(status: int) -> str:
    signal_number = -status if status < 0 else status - 128
    if signal_number in signal.Signals.__members__.values():
        return f"was killed by {signal.Signals(signal_number).name} (status {status})"
    return f"exited with status {status}"


class StepManager:
    def __init__(
        self, plan: Plan, launcher: StepLauncher, clients: HttpClientPool, status_writer: StatusWriter
    ) -> None:
        self.status_writer = status_writer
        """Belongs to the attempt that currently uses the deployment."""
        self.processes: dict[str, StepProcess] = {}
        self.client_steps: list[Step] = []
        """The running benchmark steps. They belong to an attempt, and not to the deployment."""
        self.is_serving = False
        """Whether the deployment has become ready. Until then, every exit is a failure."""
        self.down_workers: set[str] = set()
        """The workers that are being restarted, or that the job continues without."""
        self.restarting_workers: set[str] = set()
        self.disturbances: list[tuple[float, str]] = []
        self.by_name = {step.name: step for step in plan.steps}
        self.nodes_checked = asyncio.Event()
        """The workers wait for this, because the node checks require idle GPUs."""
        self.nodes = launcher.nodes
        self.compile_caches = CompileCaches(plan, launcher)
        self._timelines = {step.name: PhaseTimeline() for step in plan.steps if step.role in WORKER_ROLES}
        """Of the workers that are in their first start."""
        self._plan = plan
        self._launcher = launcher
        self._clients = clients
        self._ready_events = {step.name: asyncio.Event() for step in plan.steps}
        self._restart_log: list[dict[str, Any]] = []
        for step in plan.steps:
            status_writer.set_step(launcher.build_initial_status(step))

    def get_status(self, name: str) -> StepStatus:
        return self.status_writer.steps[name]

    def set_status_writer(self, status_writer: StatusWriter) -> None:
        """Report the steps in another attempt's status from now on."""
        for name in self.by_name:
            status_writer.set_step(self.get_status(name))
        self.status_writer = status_writer

    def update_status(self, name: str, **changes: Any) -> None:
        self.status_writer.set_step(replace(self.get_status(name), **changes))

    def record_output(self, name: str, chunk: bytes) -> None:
        """Advance a starting worker's timeline by the next `chunk` of its log."""
        if timeline := self._timelines.get(name):
            timeline.scan_chunk(chunk, time.time())
            if timeline.spans != self.get_status(name).timeline:
                self.update_status(name, timeline=timeline.spans)

    def _begin_phase(self, name: str, phase: BringUpPhase) -> None:
        if timeline := self._timelines.get(name):
            timeline.begin_phase(phase, time.time())
            self.update_status(name, timeline=timeline.spans)

    def _close_timeline(self, name: str, *, is_ready: bool = False) -> None:
        if timeline := self._timelines.pop(name, None):
            timeline.close(time.time(), is_ready=is_ready)
            self.update_status(name, timeline=timeline.spans)

    def build_cause(self, name: str, code: CauseCode, message: str, advice: str = "") -> Cause:
        status = self.get_status(name)
        return Cause(
            code=code,
            cause=f"{name} on {status.nodes[0]} {message}.",
            advice=advice or f"Read {self.by_name[name].log}.",
            file=status.log,
            node=status.nodes[0],
            role=status.role,
            step=name,
            time=time.time(),
        )

    def list_running(self) -> list[Step]:
        return [child.step for child in self.processes.values() if child.process.returncode is None]

    async def wait_until_ready(self, name: str) -> None:
        await self._ready_events[name].wait()

    async def wait_for_containers(self) -> None:
        for step in self._plan.steps:
            if step.role == CREATOR_ROLE:
                await self._ready_events[step.name].wait()

    async def wait_until_all_ready(self) -> None:
        for step in self._plan.steps:
            if step.lifetime != "teardown":
                await self._ready_events[step.name].wait()

    async def supervise_step(self, step: Step) -> None:
        """Run a step that belongs to no worker. Raise AttemptError if its failure must end the job."""
        cause = await self._run_step(step)
        if cause is None:
            return
        if step.critical or (step.ready and not self._ready_events[step.name].is_set()):
            raise AttemptError(cause)
        self._ready_events[step.name].set()
        self.status_writer.emit_warning(f"{cause.cause} The job continues without it.", step=step.name)

    async def supervise_worker(self, worker: WorkerPlan, deregister: Callable[[WorkerPlan], Awaitable[None]]) -> None:
        """Run a worker's ranks, and restart them as the recipe allows. Raise AttemptError on a fatal exit."""
        steps = [self.by_name[name] for name in worker.steps]
        restart, restart_count = worker.restart, 0
        while True:
            cause = await self._run_until_first_exit(steps)
            is_clean_exit = self.get_status(cause.step or worker.steps[0]).status == 0
            has_restarts_left = restart and restart_count < restart.max_restarts
            should_restart = restart and has_restarts_left and (restart.on == "always" or not is_clean_exit)
            is_optional = self.is_serving and not steps[0].critical
            if cause.code == CauseCode.NODE_FAILURE or not (should_restart or is_optional):
                raise AttemptError(cause)
            self.down_workers.add(worker.name)
            if should_restart:
                self.restarting_workers.add(worker.name)
            self.disturbances.append((time.time(), f"{worker.name} {'restarted' if should_restart else 'left'}"))
            ranks = [self.processes[step.name] for step in steps if step.name in self.processes]
            await self._launcher.stop_steps(ranks, grace_s=self._plan.policy.stop_grace_s)
            await deregister(worker)
            if not (should_restart and restart):
                self.status_writer.emit_warning(f"{cause.cause} The job continues without it.", step=cause.step)
                return
            backoff = Backoff(restart.backoff_s, factor=2, max_s=restart.max_backoff_s)
            delay_s = backoff.get_delay_s(restart_count)
            restart_count += 1
            self._record_restart(worker, cause, restart_count, delay_s)
            await asyncio.sleep(delay_s)
            for step in steps:
                self._ready_events[step.name].clear()
                self.update_status(step.name, restarts=restart_count, status=None, ready_at=None, ended_at=None)
            self.down_workers.discard(worker.name)

    async def retire_steps(self, steps: Sequence[Step]) -> None:
        """Stop healthy steps that nothing supervises any more, so that they can be started again."""
        children = [self.processes.pop(step.name) for step in steps]
        log_sizes = {path: path.stat().st_size for path in (self._launcher.log_directory / s.log for s in steps)}
        for step in steps:
            self._ready_events[step.name].clear()
            self.update_status(step.name, state="waiting", ready_at=None)
        try:
            await self._launcher.stop_steps(children, grace_s=self._plan.policy.stop_grace_s)
        finally:
            self.processes |= {child.step.name: child for child in children}
        # What they logged while stopping would be mistaken for the cause of a later failure.
        for path, size in log_sizes.items():
            os.truncate(path, size)

    async def stop_all(self) -> None:
        """Stop all steps, etcd and NATS last so that connection errors do not fill the other logs."""
        for name in self.by_name:
            self._close_timeline(name)
        stopped = [step.name for step in self.list_running()]
        infrastructure = [child for child in self.processes.values() if child.step.role in INFRA_ROLES]
        others = [child for child in self.processes.values() if child.step.role not in INFRA_ROLES]
        await self._launcher.stop_steps(others, grace_s=self._plan.policy.stop_grace_s)
        await self._launcher.stop_steps(infrastructure, grace_s=0)
        for name in self.by_name:
            status = self.get_status(name)
            if name in stopped or status.state in ("starting", "ready"):
                self.update_status(
                    name, state="failed" if status.state == "failed" else "stopped", ended_at=time.time()
                )

    async def run_teardown_steps(self) -> None:
        """Run the teardown steps. A failure is a warning, and never changes the outcome."""
        nodes = self._launcher.nodes
        steps = [step for step in self._plan.steps if step.lifetime == "teardown"]
        teardown_names = {step.name for step in steps}

        async def run_teardown_step(step: Step) -> None:
            if not any(nodes[node].is_lost for node in step.nodes):
                dependencies = tuple(name for name in step.after if name in teardown_names)
                timeout_s = step.timeout_s or _TEARDOWN_TIMEOUT_S
                try:
                    cause = await self._run_step(replace(step, after=dependencies, timeout_s=timeout_s))
                except OSError as error:
                    cause = self.build_cause(step.name, CauseCode.STEP_EXITED, f"could not be run: {error}")
                if cause:
                    self.status_writer.emit_warning(cause.cause, step=step.name)
            self._ready_events[step.name].set()

        await asyncio.gather(*map(run_teardown_step, steps))

    async def _run_until_first_exit(self, steps: Sequence[Step]) -> Cause:
        ranks = [asyncio.create_task(self._run_step(step)) for step in steps]
        try:
            cause = await next(asyncio.as_completed(ranks))
        finally:
            for rank in ranks:
                rank.cancel()
        assert cause, "a worker's steps are services"
        return cause

    async def _run_step(self, step: Step) -> Cause | None:
        """Start `step` after its dependencies and wait for its exit. Return the cause if it failed."""
        for name in (name for name in step.after if self.by_name[name].role == CREATOR_ROLE):
            self._begin_phase(step.name, "container")
            await self._ready_events[name].wait()
        self._begin_phase(step.name, "waiting")
        for name in step.after:
            await self._ready_events[name].wait()
        power = self._plan.benchmark.instruments.power
        if step.role == "service" and power and power.required and power.pools:
            # These services load the weights, and the node checks prove that their GPUs' power can be read.
            await self.nodes_checked.wait()
        if step.role in WORKER_ROLES:
            await self.nodes_checked.wait()
            await self.compile_caches.restored.wait()
            step = self.compile_caches.adapt_step(step)
            self._begin_phase(step.name, "container" if has_setup_marker(step) else "unknown")
        if step.role == CREATOR_ROLE:
            return await self._create_container(step)
        if step.container and step.container.image not in self._launcher.spec.prepared.images:
            self.update_status(step.name, state="failed")
            return self.build_cause(step.name, CauseCode.STEP_EXITED, "was not started, as its image is missing")
        return await self._run_process(step)

    async def _create_container(self, step: Step) -> Cause | None:
        """Create a shared container, unless an earlier bring-up has: its setup script must not run twice."""
        assert step.container
        node = self._launcher.nodes[step.nodes[0]]
        identity = identify_container(step.container, self._launcher.spec.prepared)
        if identity in node.containers:
            self.update_status(step.name, state="done")
            self._ready_events[step.name].set()
        elif cause := await self._run_process(step):
            return cause
        node.containers.add(identity)
        return None

    async def _run_process(self, step: Step, retry_count: int = 0) -> Cause | None:
        child = self.processes[step.name] = await self._launcher.start_step(step)
        phase = "starting" if step.role in WORKER_ROLES else ""
        self.update_status(step.name, state="starting", phase=phase, started_at=time.time())
        node = self.get_status(step.name).nodes[0]
        self.status_writer.emit_event("step_started", f"{step.name} started on {node}", step=step.name, node=node)
        exit_task = asyncio.create_task(child.process.wait())
        probe_task = asyncio.create_task(self._run_probes(step))
        try:
            await wait_for_first(exit_task, probe_task)
            if not exit_task.done() and (cause := probe_task.result()):
                return cause
            exit_status = await asyncio.wait_for(exit_task, step.timeout_s)
        except TimeoutError:
            await self._launcher.stop_steps([child], grace_s=self._plan.policy.stop_grace_s)
            self.update_status(step.name, state="failed", ended_at=time.time())
            return self.build_cause(step.name, CauseCode.NOT_READY, f"did not finish within {step.timeout_s:g} s")
        finally:
            exit_task.cancel()
            probe_task.cancel()
        cause = self._classify_exit(step, exit_status)
        is_lock_timeout = cause and cause.code == CauseCode.CONTAINER_START and _ROOTFS_LOCK in cause.cause
        if cause and is_lock_timeout and retry_count < _MAX_LOCK_RETRIES:
            self.status_writer.emit_warning(f"{cause.cause} It is started again.", step=step.name, node=node)
            await self._launcher.stop_steps([child], grace_s=0)
            # The event records the error. In the log it would be mistaken for the cause of a later failure.
            os.truncate(self._launcher.log_directory / step.log, child.log_offset)
            return await self._run_process(step, retry_count + 1)
        self._close_timeline(step.name)
        self.update_status(step.name, state="failed" if cause else "done", status=exit_status, ended_at=time.time())
        if cause:
            self.status_writer.emit_event("step_exited", cause.cause, step=step.name, node=node, status=exit_status)
        else:
            self._ready_events[step.name].set()
        return cause

    async def _run_probes(self, step: Step) -> Cause | None:
        if step.lifetime in ("task", "teardown"):
            return None
        log_path = self._launcher.log_directory / step.log
        for probe in step.ready:
            try:
                async with asyncio.timeout(probe.timeout_s):
                    await poll_until(partial(run_probe, probe, self._clients, self._launcher.secrets, log_path))
            except TimeoutError:
                message = f"was not ready within {probe.timeout_s:g} s ({probe.kind} {probe.target})"
                return self.build_cause(step.name, CauseCode.NOT_READY, message)
        self._ready_events[step.name].set()
        # A worker without a probe is marked ready only when it has registered, or the frontend lists it.
        if step.ready or step.role not in (*WORKER_ROLES, "frontend"):
            self.mark_ready(step.name)
        return None

    def mark_ready(self, name: str, phase: str = "") -> None:
        if self.get_status(name).state == "starting":
            self._close_timeline(name, is_ready=True)
            self.update_status(name, state="ready", phase=phase, ready_at=time.time())
            self.status_writer.emit_event("step_ready", f"{name} is {phase or 'ready'}", step=name)

    def _classify_exit(self, step: Step, exit_status: int) -> Cause | None:
        with (self._launcher.log_directory / step.log).open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - _TAIL_BYTES))
            tail = log.read().decode(errors="replace")
        if node_failure_match := NODE_FAILURE.search(tail):
            return replace(build_node_failure(node_failure_match[1], "has failed"), step=step.name, role=step.role)
        if exit_status == 0 and step.lifetime != "service":
            return None
        if step.container and (reason := find_startup_error(self._launcher.spec.site.runtime, exit_status, tail)):
            return self.build_cause(
                step.name, CauseCode.CONTAINER_START, f"could not start its container: {reason.rstrip('.')}"
            )
        return self.build_cause(step.name, CauseCode.STEP_EXITED, _describe_exit(exit_status))

    def _record_restart(self, worker: WorkerPlan, cause: Cause, restart_count: int, delay_s: float) -> None:
        self.status_writer.emit_event(
            "worker_restart", f"{cause.cause} Restart {restart_count} follows in {delay_s:g} s.", step=cause.step
        )
        self._restart_log.append(
            {"worker": worker.name, "restart": restart_count, "time": time.time(), "cause": cause.cause}
        )
        text = json.dumps({"format": FORMAT, "restarts": self._restart_log}, indent=2)
        replace_file(self._launcher.log_directory / "worker_restarts.json", text.encode())
