"""Finds the root cause of the first failure that the supervisor observed."""

import asyncio
from pathlib import Path

from orchestrator.model.attempt import AttemptSpec
from orchestrator.model.cause import PREEMPTED, Cause
from orchestrator.model.cause_codes import CauseCode, get_cause_properties
from orchestrator.model.plan import MEMORY_OPTIONS, Step
from orchestrator.model.records import replace
from orchestrator.slurm.allocation import NO_MEMORY_FOR_STEP
from orchestrator.supervisor.common.logger import get_logger
from orchestrator.supervisor.common.status_writer import StatusWriter
from orchestrator.supervisor.nodes.agent_client import build_node_failure, build_unresponsive_cause
from orchestrator.supervisor.nodes.allocation_resources import AllocationResources
lazy from orchestrator.diagnosis.explain import find_root_cause

_PING_TIMEOUT_S = 6.0
_CONTROLLER_TIMEOUT_S = 4.0
_PREEMPTION_TIMEOUT_S = 4.0
_DIAGNOSIS_TIMEOUT_S = 120.0


async def find_allocation_cause(cause: Cause, resources: AllocationResources) -> Cause:
    """Return a preemption or a node failure if one explains `cause`, and otherwise `cause`."""
    is_preempted, cause = await asyncio.gather(
        resources.allocation.is_preempted(_PREEMPTION_TIMEOUT_S), _attribute_to_lost_nodes(cause, resources)
    )
    return replace(PREEMPTED, time=cause.time) if is_preempted else cause


async def _attribute_to_lost_nodes(cause: Cause, resources: AllocationResources) -> Cause:
    """Ping all nodes, because steps on other nodes often fail before a dead node's heartbeat is missed."""
    if cause.code == CauseCode.NODE_FAILURE:
        for node in resources.nodes:
            node.is_lost = node.is_lost or node.name == cause.node
    controller_check = asyncio.create_task(resources.allocation.is_controller_reachable(_CONTROLLER_TIMEOUT_S))
    lost_nodes = [node.name for node in await resources.find_lost_nodes(_PING_TIMEOUT_S)]
    batch_node = resources.allocation.batch_node
    # If the batch node is partitioned, all other nodes appear lost. Reaching the controller rules that out.
    are_all_others_lost = batch_node not in lost_nodes and 0 < len(lost_nodes) == len(resources.nodes) - 1
    if are_all_others_lost and not await controller_check:
        partition = build_node_failure(batch_node, "is cut off from Slurm and from the job's other nodes")
        return replace(partition, time=cause.time)
    controller_check.cancel()
    if not lost_nodes:
        return cause
    if cause.code != CauseCode.NODE_FAILURE:
        cause = replace(build_unresponsive_cause(lost_nodes[0]), time=cause.time)
    # When no node responds, the fault is in the network or the controller, so no node is a suspect.
    return replace(cause, suspect_nodes=tuple(lost_nodes) if len(lost_nodes) < len(resources.nodes) else ())


async def diagnose_failure(
    trigger: Cause, log_directory: Path, status_writer: StatusWriter, spec: AttemptSpec
) -> Cause:
    if get_cause_properties(trigger.code).is_conclusive:
        return trigger
    steps = tuple(status_writer.steps.values())
    try:
        async with asyncio.timeout(_DIAGNOSIS_TIMEOUT_S):
            cause = await asyncio.to_thread(
                find_root_cause, log_directory, trigger=trigger, steps=steps, rule_dirs=spec.site.rule_dirs
            )
    except Exception:
        get_logger().exception("diagnosis has failed")
        return trigger
    if NO_MEMORY_FOR_STEP in (cause.text or "") and not any(map(_requests_memory, spec.plan.steps)):
        return replace(
            cause,
            cause=f"Slurm would not start {cause.step} on its node, as happens after its controller restarts.",
            advice="Run the job again. The error mentions memory, but the step requested none.",
            retry="same-nodes",
            family="transient",
            shared=None,
        )
    return cause


def _requests_memory(step: Step) -> bool:
    return any(step.srun_options.get(option, "0") != "0" for option in MEMORY_OPTIONS)
