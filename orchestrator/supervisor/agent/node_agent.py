"""The methods that the supervisor calls on a node."""

import os
import shutil
import threading
import time
from typing import Any

from orchestrator.gpu.registry import detect_gpu_vendor
from orchestrator.gpu.vendor import GpuQueryError, GpuReadings, GpuSensors
from orchestrator.supervisor.agent import network, node_facts
from orchestrator.supervisor.agent.bring_up.service import BringUpService
from orchestrator.supervisor.agent.process_tracker import ProcessTracker
from orchestrator.supervisor.agent.scratch import create_scratch, remove_stale_scratch
from orchestrator.supervisor.agent.stop_recorder import StopRecorder
from orchestrator.supervisor.agent.tool_runner import run_tool
lazy from orchestrator.supervisor.agent.stacks import dump_stacks

_SENSOR_LOCK_TIMEOUT_S = 5.0


class NodeAgent:
    """`AgentClient` calls the public methods by name. Their arguments and results are sent as JSON."""

    def __init__(self, tag: str, scratch_directory: str, cleanup_argv: list[str]) -> None:
        self.stops = StopRecorder()
        self._processes = ProcessTracker(tag, os.environ["SLURMD_NODENAME"])
        self._claims = network.PortClaims()
        self._scratch_directory = scratch_directory
        self._bring_up_directory: str | None = None
        self._cleanup_argv = cleanup_argv
        self._sensors: GpuSensors | None = None
        self._sensor_lock = threading.Lock()
        self.collect_facts = node_facts.collect_facts
        self.measure_activity = self._processes.measure_activity
        self.kill_steps = self._processes.kill_steps
        self.get_latest_stops = self.stops.get_latest_stops
        bring_up = BringUpService()
        self.start_prefetch = bring_up.start_prefetch
        self.poll_prefetch = bring_up.poll_prefetch
        self.restore_cache = bring_up.restore_cache
        self.publish_cache = bring_up.publish_cache

    def describe_node(self, interface: str | None, node_addr: str) -> dict[str, Any]:
        address = network.get_interface_address(interface) if interface else None
        vendor = detect_gpu_vendor()
        return {
            "ip": address or network.resolve_slurm_address(node_addr),
            "from_interface": address is not None,
            "own_addresses": network.list_own_addresses(),
            "gpu_ids": node_facts.get_allocated_gpus(),
            "gpu_vendor": vendor.name if vendor else None,
        }

    def claim_ports(
        self, count: int, fixed: list[int], public: int | None, movable: bool, repeatable: bool
    ) -> dict[str, Any]:
        """Claim a bring-up's ports. A taken `public` port is replaced by a free one only if it is `movable`."""
        self._claims.release_claims()
        taken = [port for port in fixed if not self._claims.claim_port(port)]
        first = self._claims.claim_range(count + 1, set(fixed), is_repeatable=repeatable)
        if public is not None and not self._claims.claim_port(public):
            if movable:
                public = first + count
            else:
                taken.append(public)
        by_other_job = all(map(self._claims.is_claimed_by_other_job, taken))
        return {"first": first, "public": public, "taken": taken, "by_other_job": by_other_job}

    def make_scratch(self, path: str) -> None:
        """Replace the previous bring-up's directory, or an allocation that runs many jobs would fill /tmp."""
        if self._bring_up_directory:
            shutil.rmtree(self._bring_up_directory, ignore_errors=True)
        self._bring_up_directory = path
        create_scratch(self._scratch_directory)
        os.makedirs(path, mode=0o700, exist_ok=True)

    def remove_leftovers(self, cleanup_argv: list[str]) -> None:
        """Remove dead jobs' scratch directories, and the containers that `cleanup_argv` selects."""
        remove_stale_scratch(os.path.dirname(self._scratch_directory))
        if cleanup_argv:
            run_tool(cleanup_argv)

    def read_gpu_power(self) -> GpuReadings:
        """Return nothing if the node has no GPU driver, or if the driver still blocks an earlier reading."""
        if not self._sensor_lock.acquire(timeout=_SENSOR_LOCK_TIMEOUT_S):
            return {}
        try:
            if self._sensors is None and (vendor := detect_gpu_vendor()):
                self._sensors = vendor.open_sensors()
            return self._sensors.read_gpus() if self._sensors else {}
        except GpuQueryError:
            return {}
        finally:
            self._sensor_lock.release()

    def get_time(self) -> float:
        return time.time()

    def ping(self) -> bool:
        return True

    def measure_server_load(self, step: str, port: int, duration_s: float) -> dict[str, float]:
        return self._processes.measure_listener_load(step, network.find_listening_sockets(port), duration_s)

    def sample_stops(self) -> None:
        self.stops.sample_states(self._processes.list_known())

    def dump_step_stacks(self, step: str) -> str:
        return dump_stacks([process for process in self._processes.scan_processes() if process.step == step])

    def clean_up(self) -> None:
        self._processes.kill_steps()
        if self._cleanup_argv:
            run_tool(self._cleanup_argv)
        shutil.rmtree(self._scratch_directory, ignore_errors=True)
