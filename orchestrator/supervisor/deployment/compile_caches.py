"""Gives a deployment's workers their compile caches, and saves the caches once it is ready."""

import asyncio
import os
import shlex
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from orchestrator.model.bring_up import CompileCachePlan, CompileCacheStatus
from orchestrator.model.compile_variables import CACHE_KEY_PORTS, CACHE_VARIABLES
from orchestrator.model.plan import ContainerMount, Plan, Step
from orchestrator.model.records import replace
from orchestrator.supervisor.common.status_writer import StatusWriter
from orchestrator.supervisor.deployment.step_launcher import StepLauncher
lazy from orchestrator.images.compile_store import build_cache_key, get_compile_directory
lazy from orchestrator.images.store import hash_values

_TIMEOUT_S = 90.0
_LINK_TIMEOUT_S = 10


@dataclass(kw_only=True)
class _NodeCache:
    """One node's working copy for one image."""

    node: int
    directory: str
    store: str
    name: str
    description: dict[str, str]
    status: CompileCacheStatus


def build_cache_preamble(cache: CompileCachePlan) -> str:
    """Return shell commands that set each variable of `cache` which the image and the preambles left unset."""
    lines = []
    variables = [variable for variable in CACHE_VARIABLES if variable.name in cache.variables]
    # The variables that override others come first in the table, and must not be set before those are tested.
    for variable in reversed(variables):
        value = cache.variables[variable.name]
        quoted = f'"$HOME"{value[1:]}' if value.startswith("~/") else shlex.quote(value)
        commands = [f"export {variable.name}={quoted}"]
        target = f"{quoted}/{variable.subdirectory}"
        # Kernels that were built into the image, or by its setup script, stay visible through symbolic links.
        for directory in variable.default_directories if cache.image else ():
            source = f'"$HOME"/{directory}'
            link_command = f"timeout {_LINK_TIMEOUT_S} cp -rsn {source}/. {target}"
            commands.append(f"{{ [ -d {source} ] && mkdir -p {target} && {link_command}; }} 2>/dev/null")
        markers = "".join(f"${{{name}+set}}" for name in (variable.name, *variable.overridden_by))
        lines.append(f'[ -n "{markers}" ] || {{ {"; ".join(commands)}; }} || true')
    return "\n".join(lines)


class CompileCaches:
    """No method raises: a worker whose cache is unavailable starts without one."""

    def __init__(self, plan: Plan, launcher: StepLauncher) -> None:
        self._plan = plan
        self._launcher = launcher
        self._plans_by_role = {cache.role: cache for cache in plan.compile_caches if launcher.spec.site.cache_dir}
        self._caches: dict[tuple[int, str], _NodeCache] = {}
        self._suspect_snapshots: tuple[CompileCacheStatus, ...] = ()
        self._is_published = False
        self.restored = asyncio.Event()
        """The workers wait for this."""
        if not self._plans_by_role:
            self.restored.set()

    @property
    def statuses(self) -> tuple[CompileCacheStatus, ...]:
        return tuple(cache.status for cache in self._caches.values())

    async def restore_snapshots(
        self, scratch_directory: str, status_writer: StatusWriter, suspects: tuple[CompileCacheStatus, ...]
    ) -> None:
        """Create the working copies. With `suspects`, the warm caches of a failed deployment, they start empty."""
        self._suspect_snapshots = suspects
        self._caches = self._list_caches(scratch_directory)

        async def restore_cache(cache: _NodeCache) -> None:
            fields = await self._call_agent(
                cache, "restore_cache", store=cache.store, name=cache.name, is_cold=bool(suspects)
            )
            fields.setdefault("reason", "the deployment failed with a warm cache" if suspects else "")
            cache.status = replace(cache.status, **fields)

        await asyncio.gather(*map(restore_cache, self._caches.values()))
        status_writer.update_status(compile_caches=self.statuses)
        self.restored.set()

    def adapt_step(self, step: Step) -> Step:
        """Return `step` with the mount and the variables of its cache, if all of its nodes have one."""
        if not (plan := self._plans_by_role.get(step.role)):
            return step
        key = self._build_key(plan, step)
        caches = [self._caches[node, key] for node in step.nodes]
        if any(cache.status.state == "off" for cache in caches):
            return step
        container = step.container
        if container:
            mount = ContainerMount(source=caches[0].directory, target=plan.directory)
            container = replace(container, mounts=(*container.mounts, mount))
        return replace(step, container=container, preamble=(*step.preamble, build_cache_preamble(plan)))

    async def publish_snapshots(self, status_writer: StatusWriter) -> None:
        """Save what the bring-up compiled. The engines must be idle. Later calls only report the statuses."""

        async def publish_cache(cache: _NodeCache) -> None:
            # Another node's snapshot is that node's to replace.
            other_names = {each.name for each in self._caches.values()} - {cache.name}
            suspect_names = list(
                {s.snapshot for s in self._suspect_snapshots if s.key == cache.status.key} - other_names
            )
            fields = await self._call_agent(
                cache, "publish_cache", description=cache.description, suspect_names=suspect_names
            )
            cache.status = replace(cache.status, **fields)

        if not self._is_published:
            self._is_published = True
            # Replicas compile the same kernels, so one node saves them for all.
            usable = {
                (cache.store, cache.name): cache for cache in self._caches.values() if cache.status.state != "off"
            }
            await asyncio.gather(*map(publish_cache, usable.values()))
        status_writer.update_status(compile_caches=self.statuses)

    async def _call_agent(self, cache: _NodeCache, method: str, **arguments: Any) -> dict[str, Any]:
        agent = self._launcher.nodes[cache.node]
        fields = await agent.try_call(method, timeout_s=_TIMEOUT_S, directory=cache.directory, **arguments)
        return fields or {"reason": f"`{method}` failed on the node, or took over {_TIMEOUT_S:g} s"}

    def _build_key(self, plan: CompileCachePlan, step: Step) -> str:
        spec = self._launcher.spec
        if not step.container:
            return build_cache_key(plan.gpu_type, spec.site.path)
        setup_digest = step.container.setup_script and spec.prepared.setup_digest
        return build_cache_key(plan.gpu_type, spec.prepared.images[step.container.image].digest, setup_digest)

    def _list_caches(self, scratch_directory: str) -> dict[tuple[int, str], _NodeCache]:
        """Name each snapshot MODEL-POSITIONS-SETTINGS, where a position is a node's role and index in its worker."""
        users: dict[tuple[int, str], dict[tuple[str, int], CompileCachePlan]] = defaultdict(dict)
        steps_by_name = {step.name: step for step in self._plan.steps}
        for worker in self._plan.workers:
            if plan := self._plans_by_role.get(worker.role):
                steps = [steps_by_name[name] for name in worker.steps]
                for index, node in enumerate(dict.fromkeys(node for step in steps for node in step.nodes)):
                    users[node, self._build_key(plan, steps[0])][worker.role, index] = plan
        caches, spec = {}, self._launcher.spec
        for (node, key), plans in users.items():
            plan = next(iter(plans.values()))
            model = self._plan.model and self._plan.model.source
            ports = [step.env.get(name) for step in self._plan.steps if node in step.nodes for name in CACHE_KEY_PORTS]
            settings = ([each.settings_digest for each in plans.values()], list(filter(None, ports)))
            name_parts = (model, list(plans), settings)
            caches[node, key] = _NodeCache(
                node=node,
                directory=f"{scratch_directory}/{key}" if plan.image else plan.directory,
                store=os.path.join(get_compile_directory(spec.site.cache_dir), key),
                name="-".join(hash_values(part)[:12] for part in name_parts),
                description={
                    "image": self._plan.images[plan.image].reference if plan.image else "",
                    "digest": spec.prepared.images[plan.image].digest if plan.image else "",
                    "gpu_type": plan.gpu_type,
                },
                status=CompileCacheStatus(node=self._launcher.nodes[node].name, key=key, state="off"),
            )
        return caches
