"""Starts and stops the `srun` process of each step."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.diagnosis.markers import SETUP_FINISHED
from orchestrator.model.attempt import AttemptSpec, StepStatus
from orchestrator.model.plan import Step
from orchestrator.model.records import replace
from orchestrator.slurm.allocation import SlurmAllocation
from orchestrator.slurm.containers.launch import build_step_command
from orchestrator.supervisor.agent import STEP_VARIABLE
from orchestrator.supervisor.deployment.step_environment import (
    build_proxy_exemptions,
    select_gpu_mask_by_node,
    translate_gpu_mask,
)
from orchestrator.supervisor.nodes.agent_client import MAX_LINE_BYTES, AgentClient

# These waits end early on a healthy cluster. Together they bound the teardown time on a failing one.
_SLURM_TIMEOUT_S = 1.5
_KILL_TIMEOUT_S = 1.5


@dataclass(frozen=True, eq=False)
class StepProcess:
    step: Step
    process: asyncio.subprocess.Process
    log_offset: int
    """The size of the step's log before this start."""


@dataclass(frozen=True, kw_only=True)
class StepLauncher:
    allocation: SlurmAllocation
    nodes: Sequence[AgentClient]
    spec: AttemptSpec
    env: Mapping[str, str]
    """The submitter's variables, with the allocation's."""
    secrets: Mapping[str, str]
    log_directory: Path
    container_tag: str
    """Part of the name of each container."""

    def build_initial_status(self, step: Step) -> StepStatus:
        """Return the status of `step` before it starts."""
        return StepStatus(
            name=step.name,
            role=step.role,
            worker=step.worker,
            nodes=tuple(self.allocation.nodes[node] for node in step.nodes),
            gpus=step.gpus,
            log=str(self.log_directory / step.log),
        )

    async def start_step(self, step: Step, *, pipes: bool = False) -> StepProcess:
        site = self.spec.site
        # etcd logs the value of each ETCD_ variable that it does not know, and refuses those it has flags for.
        is_etcd = any(probe.kind == "etcd" for probe in step.ready)
        env = {name: value for name, value in self.env.items() if not (is_etcd and name.startswith("ETCD_"))}
        secrets = {} if is_etcd else self.secrets
        wrapped = build_step_command(
            self._adapt_step(step), site=site, prepared=self.spec.prepared, tag=self.container_tag, secrets=secrets
        )
        argv = self.allocation.build_srun_argv(
            step.name, step.nodes, tasks=step.tasks, mpi=step.mpi, task_counts=list(map(len, step.uneven_gpus))
        )
        if step.lifetime == "service" and step.tasks > 1:
            argv.append("--wait=1")  # A rank that exits with 0 ends the others too.
        argv += [f"--{name}={value}" if value else f"--{name}" for name, value in step.srun_options.items()]
        with (self.log_directory / step.log).open("ab") as log:
            log_offset = log.tell()
            process = await asyncio.create_subprocess_exec(
                *argv,
                *wrapped.srun_options,
                *wrapped.argv,
                executable=self.allocation.srun_path,
                env={**env, **wrapped.env, STEP_VARIABLE: f"{self.allocation.unique_id}/{step.name}"},
                cwd=self.spec.cwd if os.path.isdir(self.spec.cwd) else None,
                stdin=asyncio.subprocess.PIPE if pipes else asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE if pipes else log,
                stderr=log,
                limit=MAX_LINE_BYTES,
            )
        return StepProcess(step, process, log_offset)

    def _adapt_step(self, step: Step) -> Step:
        if has_setup_marker(step):
            step = replace(step, preamble=(*step.preamble, f"echo {SETUP_FINISHED} >&2"))
        site = self.spec.site
        step = translate_gpu_mask(step, site.visible_devices_env, self.nodes[step.nodes[0]].gpu_ids)
        if step.uneven_gpus:
            gpu_ids = {self.allocation.nodes[node]: self.nodes[node].gpu_ids for node in step.nodes}
            step = select_gpu_mask_by_node(step, site.visible_devices_env, gpu_ids)
        image = step.container and self.spec.prepared.images.get(step.container.image)
        env = {**self.env, **step.inherited_env, **(image.env if image else {}), **step.env}
        addresses = (address for node in self.nodes for address in node.addresses)
        return replace(step, env=step.env | build_proxy_exemptions(env, addresses))

    async def stop_steps(self, processes: Collection[StepProcess], *, grace_s: float) -> None:
        """Send SIGTERM, wait up to `grace_s` for the last log lines, then SIGKILL the steps and their orphans."""
        reachable = [child for child in processes if not any(self.nodes[n].is_lost for n in child.step.nodes)]
        if grace_s and (alive := _list_alive(reachable)):
            await self.allocation.terminate_steps({child.step.name for child in alive}, timeout_s=_SLURM_TIMEOUT_S)
            await _wait_for_exits(alive, grace_s)
        step_names_by_node: dict[int, list[str]] = {}
        for child in processes:
            for node in child.step.nodes:
                step_names_by_node.setdefault(node, []).append(child.step.name)
        kills = (
            self.nodes[node].try_call("kill_steps", steps=steps, timeout_s=_KILL_TIMEOUT_S)
            for node, steps in step_names_by_node.items()
        )
        await asyncio.gather(*kills)
        await _wait_for_exits(reachable, 0.2)
        # An `srun` that is still alive has not reached its node yet, or cannot reach it.
        for signal_number, awaited in ((signal.SIGTERM, reachable), (signal.SIGKILL, processes)):
            for child in _list_alive(processes):
                with contextlib.suppress(ProcessLookupError):
                    child.process.send_signal(signal_number)
            await _wait_for_exits(awaited, _KILL_TIMEOUT_S)


def has_setup_marker(step: Step) -> bool:
    """Whether each of the step's tasks logs `SETUP_FINISHED` between its preamble and its command."""
    return step.lifetime == "service" and any(text.strip() for text in step.preamble)


def _list_alive(processes: Collection[StepProcess]) -> list[StepProcess]:
    return [child for child in processes if child.process.returncode is None]


async def _wait_for_exits(processes: Collection[StepProcess], timeout_s: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            for child in _list_alive(processes):
                await child.process.wait()
