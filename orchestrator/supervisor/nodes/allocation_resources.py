"""The resources that all deployments of an allocation share: its nodes, their addresses and their ports."""

import asyncio
import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from orchestrator.gpu.registry import GPU_VENDORS
from orchestrator.host.imports import import_with_lazy_dependencies
from orchestrator.model.attempt import AttemptSpec
from orchestrator.model.cause import PORT_HELD_BY_JOB, Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.compile_variables import CACHE_KEY_PORTS
from orchestrator.model.instruments import EXPORTER_ROLE
from orchestrator.model.placeholders import PlaceholderValues
from orchestrator.model.plan import Plan
from orchestrator.slurm.allocation import SlurmAllocation
from orchestrator.slurm.containers.launch import build_cleanup_argv
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.common.clock import get_loop_time
from orchestrator.supervisor.common.status_writer import StatusWriter
from orchestrator.supervisor.nodes.agent_client import AgentClient, start_agent
from orchestrator.supervisor.nodes.public_port import DEFAULT_PORT, requires_default_port

# A killed engine keeps its GPUs and its ports until the kernel has freed its pinned memory.
_RELEASE_TIMEOUT_S = 180.0
_RETRY_INTERVAL_S = 0.2
# No job has this id, so a cleanup for it removes only the containers of jobs that have ended.
_UNUSED_JOB_ID = "0"


def _can_move_public_port(spec: AttemptSpec) -> bool:
    return spec.site.shared_ports or not requires_default_port(spec.plan, spec.cwd)


def _has_cache_key_ports(plan: Plan) -> bool:
    return bool(plan.compile_caches) and any(name in step.env for step in plan.steps for name in CACHE_KEY_PORTS)


@dataclass
class AllocationResources:
    allocation: SlurmAllocation
    nodes: list[AgentClient] = field(default_factory=list)
    scratch_directory: str = ""
    bring_up_s: float = 0.0
    """How long the last deployment took to become ready."""
    variables: dict[str, str] = field(default_factory=dict)
    """What Slurm and the site's plug-ins have set for this allocation."""
    _ips: tuple[str, ...] = ()
    _bring_up_count: int = 0
    _last_job: str = ""
    _container_generation: int = 0
    _public_port: int = DEFAULT_PORT

    @property
    def release_timeout_s(self) -> float:
        """Time to wait for the previous deployment to release its GPUs and ports."""
        return _RELEASE_TIMEOUT_S if self._bring_up_count > 1 else 0.0

    async def start_agents(self, spec: AttemptSpec, env: Mapping[str, str], log_directory: Path) -> None:
        """Start an agent on each node. Later calls do nothing."""
        if self.scratch_directory:
            return
        mark = self.allocation.unique_id
        # Not TMPDIR: the submitter's is often on the shared filesystem, which starves etcd.
        self.scratch_directory = f"/tmp/slurmserve-{mark}"
        arguments = (
            mark,
            self.scratch_directory,
            *(build_cleanup_argv(spec.site.runtime, self.allocation.job_id) or ()),
        )
        launch_agent = partial(
            start_agent, self.allocation, site=spec.site, env=env, arguments=arguments, log_directory=log_directory
        )
        for index in range(len(self.allocation.nodes)):
            self.nodes.append(await launch_agent(index))
        # The first probe needs these slow imports, and the supervisor is idle until the agents respond.
        import_with_lazy_dependencies("httpx")
        importlib.import_module("httpcore")
        for index, node in enumerate(self.nodes):
            try:
                await node.call_method("ping")
            except AttemptError:
                if not node.find_launch_error():
                    raise
                # A launch times out when Slurm suspends the job during it.
                self.nodes[index] = await launch_agent(index)

    async def claim_resources(
        self, spec: AttemptSpec, log_directory: Path, status_writer: StatusWriter
    ) -> tuple[PlaceholderValues, str]:
        """Claim ports and scratch space for one bring-up. Raises AttemptError for a port that is in use.

        Returns the binding and the container tag, which changes only when the earlier containers are discarded.
        """
        plan = spec.plan
        if len(self.nodes) < plan.nodes:
            message = f"Slurm gave the job {len(self.nodes)} nodes, and its plan needs {plan.nodes}."
            advice = "Remove `nodes` from sbatch_directives."
            raise AttemptError(Cause(code=CauseCode.NODE_CHECK, cause=message, advice=advice, family="configuration"))
        self._bring_up_count += 1
        scratch_directory = f"{self.scratch_directory}/{self.allocation.job_id}-{self._bring_up_count}"
        self._ips = self._ips or await self._resolve_addresses(spec.site.network_interface, status_writer)
        if not any(node.containers for node in self.nodes):
            await self._remove_leftovers(spec.site.runtime)
        await asyncio.gather(*(node.call_method("make_scratch", path=scratch_directory) for node in self.nodes))
        is_movable = _can_move_public_port(spec)
        # A compile cache that is keyed by ports needs the same ones in each job. A failure may be due to them.
        is_repeatable = spec.attempt == 1 and spec.job != self._last_job and _has_cache_key_ports(plan)
        self._last_job = spec.job
        claims = await asyncio.gather(
            *(self._claim_ports(plan, index, is_movable, is_repeatable) for index in range(plan.nodes))
        )
        self._public_port = next((public for _, public in claims if public), DEFAULT_PORT)
        if self._public_port != DEFAULT_PORT:
            status_writer.emit_event(
                "port_moved", f"Port {DEFAULT_PORT} is taken, so the public port is {self._public_port}"
            )
        binding = PlaceholderValues(
            hosts=self.allocation.nodes,
            ips=self._ips,
            first_ports=tuple(first for first, _ in claims),
            public_port=self._public_port,
            logs=str(log_directory),
            model=spec.prepared.model_path,
            extra_models=tuple(model.path for model in spec.prepared.extra_models),
            scratch=scratch_directory,
            slurm_job_id=self.allocation.job_id,
            python=spec.site.python,
        )
        return binding, f"{self.allocation.job_id}-{self._container_generation}"

    def has_port_for(self, spec: AttemptSpec) -> bool:
        """Whether the job can use the public port that the last bring-up got."""
        return self._public_port == DEFAULT_PORT or _can_move_public_port(spec)

    async def find_lost_nodes(self, timeout_s: float) -> list[AgentClient]:
        """Ping every node, then mark as lost and return those that do not respond within `timeout_s`."""
        nodes = [node for node in self.nodes if node.last_message_at is not None]
        replies = await asyncio.gather(*(node.try_call("ping", timeout_s=timeout_s) for node in nodes))
        for node, reply in zip(nodes, replies, strict=True):
            node.is_lost = reply is None
        return [node for node in nodes if node.is_lost]

    async def close(self) -> None:
        await asyncio.gather(*(node.close() for node in self.nodes))

    async def _remove_leftovers(self, runtime: str) -> None:
        """Slurm kills a cancelled job's cleanup with its cgroup, so each job also cleans up at its start."""
        cleanup = (
            build_cleanup_argv(runtime, self.allocation.job_id if self._bring_up_count > 1 else _UNUSED_JOB_ID) or ()
        )
        await asyncio.gather(*(node.call_method("remove_leftovers", cleanup_argv=cleanup) for node in self.nodes))
        # A new tag keeps a container that could not be removed from being mistaken for a new one.
        self._container_generation += 1

    async def _resolve_addresses(self, interface: str | None, status_writer: StatusWriter) -> tuple[str, ...]:
        slurm_addresses = await self.allocation.get_node_addresses()
        replies = await asyncio.gather(
            *(
                n.call_method("describe_node", interface=interface, node_addr=slurm_addresses.get(n.name, n.name))
                for n in self.nodes
            )
        )
        for node, reply in zip(self.nodes, replies, strict=True):
            node.addresses = [node.name, reply["ip"], *reply["own_addresses"]]
            node.gpu_ids = reply["gpu_ids"]
            node.gpu_vendor = GPU_VENDORS.get(reply["gpu_vendor"])
            if interface and not reply["from_interface"]:
                message = f"{node.name} has no address on {interface}, so its Slurm address {reply['ip']} is used"
                status_writer.emit_warning(message, node=node.name)
        return tuple(reply["ip"] for reply in replies)

    async def _claim_ports(
        self, plan: Plan, index: int, is_movable: bool, is_repeatable: bool
    ) -> tuple[int, int | None]:
        node = self.nodes[index]
        fixed = {port.port: port.step for port in plan.fixed_ports if port.node == index}
        public = DEFAULT_PORT if plan.serving and plan.serving.node == index else None
        ports = [port for port in fixed if port != public]
        # An optional exporter whose port is taken exits, and the job continues without it.
        optional_steps = {step.name for step in plan.steps if step.role == EXPORTER_ROLE and not step.critical}
        deadline = get_loop_time() + self.release_timeout_s
        while True:
            claim = await node.call_method(
                "claim_ports",
                count=plan.port_counts[index],
                fixed=ports,
                public=public,
                movable=is_movable,
                repeatable=is_repeatable,
            )
            taken = [port for port in claim["taken"] if fixed.get(port) not in optional_steps]
            if not taken or claim["by_other_job"] or get_loop_time() >= deadline:
                break
            await asyncio.sleep(_RETRY_INTERVAL_S)
        for port in taken:
            reason = f"{fixed[port]} needs it" if port in fixed else "the recipe's commands may assume it"
            raise AttemptError(
                Cause(
                    code=CauseCode.PORT_TAKEN,
                    rule=PORT_HELD_BY_JOB if claim["by_other_job"] else None,
                    cause=f"Port {port} is taken on {node.name}, and {reason}.",
                    advice=f"End the process that listens there (`ss -ltnp 'sport = {port}'`), or ask for whole nodes.",
                    retry="other-nodes",
                    family="transient",
                    node=node.name,
                    step=fixed.get(port),
                )
            )
        return claim["first"], claim["public"]
