"""Decides which of an allocation's unpacked containers a later job may use."""

import asyncio
import hashlib
from collections.abc import Iterable, Sequence

import msgspec

from orchestrator.model.attempt import AttemptSpec
from orchestrator.model.plan import ContainerSpec, Plan, Step
from orchestrator.model.records import replace
from orchestrator.slurm.containers.launch import build_cleanup_argv, format_container_tag
from orchestrator.slurm.containers.sharing import CREATOR_ROLE, identify_container
from orchestrator.supervisor.nodes.agent_client import AgentClient


def scope_containers(plan: Plan, spec: AttemptSpec) -> Plan:
    """Return `plan`, whose containers are shared, with each one named after all that may have written to it.

    Two jobs then use one filesystem only if they would have set it up in the same way. A benchmark command may
    install or write anything, so its container belongs to one attempt. So does every container of a job without
    `policy.compile_cache`, which must not find an earlier job's kernels.
    """
    command_containers = {_get_key(p.step.container) for p in plan.benchmark.points if p.step and p.step.container}
    users: dict[tuple[str, str, str | None], list[Step]] = {}
    for step in plan.all_steps:
        if step.container and step.container.shared_as:
            users.setdefault(_get_key(step.container), []).append(step)
    private_containers = command_containers if plan.policy.compile_cache else users
    scopes = {
        key: f"{spec.job}-{spec.attempt}" if key in private_containers else _compute_scope(steps, spec)
        for key, steps in users.items()
    }

    def scope_step(step: Step) -> Step:
        container = step.container
        if not (container and container.shared_as):
            return step
        shared_as = f"{container.shared_as}-{scopes[_get_key(container)]}"
        return replace(step, container=replace(container, shared_as=shared_as))

    points = tuple(replace(point, step=point.step and scope_step(point.step)) for point in plan.benchmark.points)
    prepare_step = plan.benchmark.prepare_step and scope_step(plan.benchmark.prepare_step)
    benchmark = replace(plan.benchmark, points=points, prepare_step=prepare_step)
    return replace(plan, steps=tuple(map(scope_step, plan.steps)), benchmark=benchmark)


async def remove_unused_containers(nodes: Sequence[AgentClient], plan: Plan, spec: AttemptSpec, tag: str) -> None:
    """Remove the containers of earlier jobs that `plan` does not use. They often lie in the node's memory."""
    shared = (step.container for step in plan.steps if step.container and step.container.shared_as)
    used = {identify_container(container, spec.prepared) for container in shared}

    async def remove_container(node: AgentClient, identity: str) -> None:
        node.containers.discard(identity)
        cleanup_argv = build_cleanup_argv(spec.site.runtime, format_container_tag(tag, identity))
        await node.call_method("remove_leftovers", cleanup_argv=cleanup_argv or ())

    await asyncio.gather(*[remove_container(node, identity) for node in nodes for identity in node.containers - used])


def _get_key(container: ContainerSpec) -> tuple[str, str, str | None]:
    return container.shared_as, container.image, container.setup_script


def _compute_scope(steps: Iterable[Step], spec: AttemptSpec) -> str:
    """Digest the user's code that runs in a container: preambles, services' commands and the setup script."""
    writers: list[object] = []
    for step in steps:
        writers += step.preamble
        if step.role == "service":
            writers.append((step.argv, step.all_env, spec.files_digest))
        elif step.role == CREATOR_ROLE and step.container and step.container.setup_script:
            writers.append((step.env, step.container.mounts, spec.files_digest))
    encoded = sorted({msgspec.json.encode(writer, order="sorted") for writer in writers})
    return hashlib.sha256(b"".join(encoded)).hexdigest()[:12]
