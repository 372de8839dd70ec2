"""The interface between the benchmark code and the rest of the supervisor."""

import asyncio
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Literal, Protocol

lazy import httpx

from orchestrator.gpu.vendor import GpuReadings, GpuVendor
from orchestrator.model.attempt import AttemptSpec, PointProgress
from orchestrator.model.bring_up import CompileCacheStatus
from orchestrator.model.load import ChatFrame
from orchestrator.model.plan import Plan, Step
from orchestrator.model.results import PointResult
from orchestrator.supervisor.deployment.metrics_scraper import ServerCounters


class BenchmarkContext(Protocol):
    """One attempt on one deployment. Raising AttemptError ends it, and a restart gets a new context."""

    @property
    def spec(self) -> AttemptSpec: ...

    @property
    def plan(self) -> Plan:
        """The bound plan, which contains no placeholders."""

    @property
    def log_directory(self) -> Path: ...

    @property
    def hosts(self) -> tuple[str, ...]:
        """The nodes' names, by index."""

    @property
    def is_reused(self) -> bool:
        """Whether an earlier job has used this deployment."""

    @property
    def chat_frames(self) -> dict[bytes, ChatFrame]:
        """A cache of the engine's chat encodings, which lasts as long as the deployment."""

    @property
    def compile_caches(self) -> tuple[CompileCacheStatus, ...]: ...

    @property
    def gpu_vendor(self) -> GpuVendor: ...

    def get_final_results(self) -> tuple[PointResult, ...]:
        """Return the results of the points that need no further run, including those of earlier attempts."""

    def emit_event(self, kind: str, message: str, **data: Any) -> None: ...

    def set_progress(self, current: PointProgress | None) -> None:
        """Set the running point. If the deployment fails during it, the supervisor records it as invalid."""

    def add_span(self, kind: Literal["warm-up", "measuring"], start: float, end: float) -> None: ...

    def record_results(self, *results: PointResult) -> None: ...

    def report_traffic(self, *, in_flight: int, received: int) -> None:
        """Report the client's counters to the stall watchdog. Any change of `received` counts as progress."""

    async def verify_deployment(self, *, since: float) -> tuple[str, ...]:
        """Check that every worker is alive, and return the disturbances since the Unix time `since`.

        Await it before validating a point. If the deployment has failed, the caller is cancelled instead.
        """

    async def read_counters(self) -> ServerCounters: ...

    def get_http_client(self, url: str) -> httpx.AsyncClient:
        """Return a pooled client for the server at `url`. It ignores proxy variables."""

    async def read_gpu_power(self, node: int) -> GpuReadings:
        """Return each GPU's power and other sensors by the plan's GPU index. Empty if the node has no GPU driver."""

    async def measure_clock_offset_s(self, node: int) -> float:
        """Return a lower bound on the difference between the node's clock and the supervisor's."""

    def open_step(self, step: Step, *, pipes: bool = False) -> AbstractAsyncContextManager[asyncio.subprocess.Process]:
        """Start a bound step, appending to its log. Leaving the block stops and reaps it.

        With `pipes`, only stderr goes to the log, and stdin and stdout are the caller's (lines of up to
        16 MiB). Its exit does not by itself fail the attempt.
        """
