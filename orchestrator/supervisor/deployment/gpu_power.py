"""Reads the power of the GPUs under test, and proves before the weights load that required power can be read."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from orchestrator.gpu.vendor import GpuReadings
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.instruments import EXPORTER_ROLE, PowerSpec
from orchestrator.model.plan import WORKER_ROLES, Plan
from orchestrator.results.energy.exporter_page import GpuPowerSample, parse_gpu_page
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.deployment.http_client_pool import HttpClientPool
from orchestrator.supervisor.nodes.agent_client import AgentClient

MAX_CLOCK_OFFSET_S = 0.5
_RETRY_INTERVAL_S = 0.25

type GpuAssignment = dict[str, Any]
"""The worker or the service pool that uses a GPU, with the keys of the manifest."""


def list_gpu_assignments(plan: Plan) -> Iterator[tuple[int, int, GpuAssignment]]:
    """Yield the node index and the GPU index of each GPU under test, with its assignment."""
    for step in plan.steps:
        worker = {"worker_role": step.role, "worker_index": step.worker, "worker_process": step.rank, "het_group": None}
        for node, gpus in step.gpus_by_node.items() if step.role in WORKER_ROLES else ():
            yield from ((node, gpu, worker) for gpu in gpus)
    power = plan.benchmark.instruments.power
    for service, nodes in power.pools if power else ():
        for index, node in enumerate(nodes):
            pool = {"worker_role": service, "worker_index": index, "worker_process": 0, "het_group": None}
            yield from ((node, gpu, pool | {"kind": "pool"}) for gpu in range(plan.gpus_per_node))


def group_gpus_by_node(plan: Plan) -> dict[int, list[int]]:
    gpus: dict[int, list[int]] = {}
    for node, gpu in sorted({(node, gpu) for node, gpu, _ in list_gpu_assignments(plan)}):
        gpus.setdefault(node, []).append(gpu)
    return gpus


def build_telemetry_error(message: str, node: str | None = None) -> AttemptError:
    advice = "Check the source of power samples on the node, or remove `required` from `telemetry`."
    return AttemptError(
        Cause(code=CauseCode.TELEMETRY, cause=message, advice=advice, family="configuration", node=node)
    )


class GpuPowerReader:
    def __init__(
        self,
        power: PowerSpec,
        read_driver: Callable[[int], Awaitable[GpuReadings]],
        fetch_page: Callable[[str], Awaitable[str | None]],
    ) -> None:
        self._exporter, self._read_driver, self._fetch_page = power.exporter, read_driver, fetch_page
        self._uuids: dict[int, dict[str, str]] = {}
        self.source_name = "the GPU exporter" if power.exporter else "the driver"

    async def read_node(self, node: int) -> dict[str, GpuPowerSample]:
        """Return the samples by the plan's GPU index. A GPU that reports no power, or 0 W, is omitted."""
        if self._exporter is None:
            return {
                index: GpuPowerSample(gpu["uuid"], gpu["power_w"], gpu["utilization_pct"], None, gpu["temperature_c"])
                for index, gpu in (await self._read_driver(node)).items()
                if gpu["power_w"]
            }
        # A driver that did not respond is queried again, since matching by index may pick another GPU.
        if not self._uuids.get(node):
            self._uuids[node] = {gpu["uuid"]: index for index, gpu in (await self._read_driver(node)).items()}
        page = await self._fetch_page(dict(self._exporter.urls)[node])
        samples, indices = parse_gpu_page(page or "", self._exporter.mapping), self._uuids[node]
        # An exporter's numbering differs from the job's on a shared node, and may differ from ROCm's on any node.
        by_identity = {indices[sample.uuid]: sample for sample in samples.values() if sample.uuid in indices}
        is_unique = len(by_identity) == sum(sample.uuid in indices for sample in samples.values())
        return by_identity if by_identity and is_unique else samples


async def verify_required_power(plan: Plan, power: PowerSpec, nodes: Sequence[AgentClient]) -> None:
    """Wait until each GPU under test has reported its power. Raise AttemptError on a timeout."""
    # Evaluations get no energy. A deployment that is started again for them has no exporters.
    has_exporters = not power.exporter or any(step.role == EXPORTER_ROLE for step in plan.steps)
    if not has_exporters or (plan.benchmark.points and all(point.evaluates for point in plan.benchmark.points)):
        return
    client_node = nodes[plan.benchmark.node]
    if power.check_clocks and (offset_s := await client_node.measure_clock_offset_s()) > MAX_CLOCK_OFFSET_S:
        message = f"The clock of {client_node.name} is {offset_s:.1f} s off the supervisor's, which times the samples."
        raise build_telemetry_error(message, client_node.name)

    async def fetch_page(url: str) -> str | None:
        response = await clients.request(url, timeout_s=power.request_timeout_s)
        return response.text if response is not None and response.is_success else None

    async def wait_for_node(node: int) -> None:
        while True:
            samples = await reader.read_node(node)
            missing[node] = [gpu for gpu in missing[node] if str(gpu) not in samples]
            if not missing[node]:
                return
            await asyncio.sleep(_RETRY_INTERVAL_S)

    missing = group_gpus_by_node(plan)
    reader = GpuPowerReader(power, lambda node: nodes[node].read_gpus(plan.gpus_per_node), fetch_page)
    clients = HttpClientPool()
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(power.startup_timeout_s):
                await asyncio.gather(*map(wait_for_node, missing))
    finally:
        await clients.close()
    for node, gpus in missing.items():
        if gpus:
            host, timeout_s = nodes[node].name, power.startup_timeout_s
            message = f"GPU {gpus[0]} of {host} gave no power through {reader.source_name} in {timeout_s:g} s."
            raise build_telemetry_error(message, host)
