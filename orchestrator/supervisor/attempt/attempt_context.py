"""Implements `BenchmarkContext` for one attempt, with the watchdog for a point that makes no progress."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

lazy import httpx

from orchestrator.gpu.registry import DEFAULT_GPU_VENDOR
from orchestrator.gpu.vendor import GpuReadings, GpuVendor
from orchestrator.model.attempt import AttemptSpec, PointProgress, Span, StepState
from orchestrator.model.bring_up import CompileCacheStatus
from orchestrator.model.load import ChatFrame
from orchestrator.model.plan import Plan, Step
from orchestrator.model.records import replace
from orchestrator.model.results import PointResult
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.common.status_writer import StatusWriter
from orchestrator.supervisor.deployment.deployment import RunningDeployment
from orchestrator.supervisor.deployment.metrics_scraper import ServerCounters
from orchestrator.supervisor.deployment.stall_watchdog import StallWatchdog
from orchestrator.supervisor.deployment.step_launcher import StepLauncher

_ECHO_INTERVAL_S = 0.5


@dataclass(kw_only=True)
class AttemptContext:
    spec: AttemptSpec
    plan: Plan
    log_directory: Path
    hosts: tuple[str, ...]
    is_reused: bool
    get_final_results: Callable[[], tuple[PointResult, ...]]
    deployment: RunningDeployment
    launcher: StepLauncher
    status_writer: StatusWriter
    _in_flight: int = 0
    _received: int = 0

    @property
    def chat_frames(self) -> dict[bytes, ChatFrame]:
        return self.deployment.chat_frames

    @property
    def compile_caches(self) -> tuple[CompileCacheStatus, ...]:
        return self.deployment.steps.compile_caches.statuses

    @property
    def gpu_vendor(self) -> GpuVendor:
        return next((node.gpu_vendor for node in self.launcher.nodes if node.gpu_vendor), DEFAULT_GPU_VENDOR)

    def emit_event(self, kind: str, message: str, **data: Any) -> None:
        self.status_writer.emit_event(kind, message, **data)

    def set_progress(self, current: PointProgress | None) -> None:
        self.status_writer.set_progress(current)

    def add_span(self, kind: Literal["warm-up", "measuring"], start: float, end: float) -> None:
        self.status_writer.add_span(Span(kind=kind, start=start, end=end))

    def record_results(self, *results: PointResult) -> None:
        self._in_flight = 0
        self.status_writer.record_results(*results)

    def report_traffic(self, *, in_flight: int, received: int) -> None:
        self._in_flight, self._received = in_flight, received

    async def verify_deployment(self, *, since: float) -> tuple[str, ...]:
        disturbances = await self.deployment.verify_health(since)
        if self.deployment.failure.done():
            raise AttemptError(self.deployment.failure.result())
        return disturbances

    async def read_counters(self) -> ServerCounters:
        return await self.deployment.metrics.read_counters()

    def get_http_client(self, url: str) -> httpx.AsyncClient:
        return self.deployment.clients.get_client(url)

    async def read_gpu_power(self, node: int) -> GpuReadings:
        return await self.launcher.nodes[node].read_gpus(self.plan.gpus_per_node)

    async def measure_clock_offset_s(self, node: int) -> float:
        return await self.launcher.nodes[node].measure_clock_offset_s()

    @contextlib.asynccontextmanager
    async def open_step(self, step: Step, *, pipes: bool = False) -> AsyncIterator[asyncio.subprocess.Process]:
        if step.container:
            # The step may share a container that another step is still creating.
            await self.deployment.steps.wait_for_containers()
        log_path = self.log_directory / step.log
        is_streamed = self.plan.benchmark.stream_output and not pipes
        echo_task = (
            asyncio.create_task(self._echo_log(log_path, log_path.stat().st_size if log_path.exists() else 0))
            if is_streamed
            else None
        )
        child = await self.launcher.start_step(step, pipes=pipes)
        status = replace(self.launcher.build_initial_status(step), state="ready", started_at=time.time())
        self.status_writer.set_step(status)
        self.deployment.steps.client_steps.append(step)
        try:
            yield child.process
        finally:
            self.deployment.steps.client_steps.remove(step)
            exit_status = child.process.returncode
            state: StepState = "stopped" if exit_status is None else "failed" if exit_status else "done"
            self.status_writer.set_step(replace(status, state=state, status=exit_status, ended_at=time.time()))
            grace_s = 0 if pipes else self.plan.policy.stop_grace_s
            if echo_task:
                echo_task.cancel()
            await self.launcher.stop_steps([child], grace_s=grace_s)

    async def _echo_log(self, path: Path, offset: int) -> None:
        """Copy new lines of `path` to the job's log until cancelled. Copying whole lines keeps secrets redactable."""
        with path.open("a+", errors="replace", newline="") as log:
            log.seek(offset)
            partial_line = ""
            try:
                while True:
                    lines, newline, partial_line = (partial_line + log.read()).rpartition("\n")
                    self.status_writer.echo_output(lines + newline)
                    await asyncio.sleep(_ECHO_INTERVAL_S)
            finally:
                self.status_writer.echo_output(partial_line + log.read())

    async def watch_for_stall(self) -> None:
        """Run until cancelled. Raise AttemptError if requests in flight make no progress."""
        await StallWatchdog(
            self.plan, self.deployment, lambda: (self.status_writer.status.current, self._in_flight, self._received)
        ).watch_points()
