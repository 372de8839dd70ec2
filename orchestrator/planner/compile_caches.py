"""Plans the compile and autotune caches that each role's workers keep between jobs."""

import hashlib
import posixpath
import re
from collections.abc import Iterator

from orchestrator.engines.registry import get_role_engines
from orchestrator.model import placeholders
from orchestrator.model.bring_up import CompileCachePlan
from orchestrator.model.compile_variables import CACHE_VARIABLES, CacheVariable
from orchestrator.model.plan import Step
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.inputs import PlanInputs

# Compilers store absolute paths, so the path in a container is the same in every job.
_CONTAINER_DIRECTORY = "/slurmserve-compile-cache"
_HOST_DIRECTORY = f"{placeholders.SCRATCH}/compile-host"
_ASSIGNMENT = re.compile(r"\b([A-Z][A-Z_0-9]+)=")


def plan_compile_caches(builder: PlanBuilder) -> tuple[CompileCachePlan, ...]:
    inputs = builder.inputs
    engines = get_role_engines(inputs.recipe)
    caches = []
    for name, role in inputs.recipe.roles.get_present().items():
        step = next((step for step in builder.steps.values() if step.role == name), None)
        if step is None or engines[name].is_simulated or not inputs.policy.compile_cache:
            continue
        args, env = (sorted(map(repr, values.items())) for values in (role.args, role.env))
        settings = (builder.containers.model_source, name, args, role.extra_args, env, len(step.gpus))
        digest = hashlib.sha256(repr(settings).encode()).hexdigest()[:12]
        directory = _CONTAINER_DIRECTORY if step.container else _HOST_DIRECTORY
        variables = {
            variable.name: variable.value
            if variable.value.startswith("~/")
            else f"{directory}/{variable.value.format(scope=digest)}"
            for variable in _iterate_managed_variables(step, inputs)
        }
        caches.append(
            CompileCachePlan(
                role=name,
                image=step.container.image if step.container else None,
                gpu_type=inputs.gpu_type,
                directory=directory,
                variables=variables,
                settings_digest=digest,
            )
        )
    return tuple(caches)


def _iterate_managed_variables(step: Step, inputs: PlanInputs) -> Iterator[CacheVariable]:
    """Omit each cache that the recipe, the cluster or the submitter directs with a variable or a mount."""
    env = {**inputs.inherited_env, **step.env}
    preamble = "\n".join((inputs.cluster.default_bash_preamble or "", *step.preamble))
    set_names = {*inputs.cluster.env, *step.env, *_ASSIGNMENT.findall(preamble)}
    # vLLM derives its cache from this. A submitter's value is meant for the login node, and is rarely mounted.
    if "XDG_CACHE_HOME" in set_names:
        set_names.add("VLLM_CACHE_ROOT")
    set_names |= env.keys()
    targets = [_format_prefix(mount.target) for mount in step.container.mounts] if step.container else []
    homes = {"/root", env.get("HOME", "/root")}
    for variable in CACHE_VARIABLES:
        paths = [_format_prefix(home, directory) for home in homes for directory in variable.default_directories]
        if set_names & {variable.name, *variable.overridden_by}:
            continue
        if any(path.startswith(target) or target.startswith(path) for path in paths for target in targets):
            set_names.add(variable.name)
        else:
            yield variable


def _format_prefix(*parts: str) -> str:
    """Return the path with one trailing slash. `PurePath.is_relative_to` would take most of a plan's time."""
    return posixpath.normpath(posixpath.join(*parts)).rstrip("/") + "/"
