"""Collects the facts that the rules need for one plan."""

import os
from collections.abc import Iterator, Mapping
from itertools import islice

from orchestrator.checks.checkpoint import CheckpointInfo
from orchestrator.checks.context import CheckContext, MissingFact
from orchestrator.checks.fact_cache import FactCache
from orchestrator.checks.flag_validation import PackageInspection, parse_program
from orchestrator.checks.role_settings import collect_role_settings
from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.recipe import Recipe
from orchestrator.config.recipes import RecipeVariant
from orchestrator.host.task_group import open_task_group
from orchestrator.model import placeholders
from orchestrator.model.plan import WORKER_ROLES, ContainerSpec, Plan
from orchestrator.model.prepared import PreparedArtifacts
from orchestrator.planner.containers import resolve_host_path

_MAX_PROBED_ALIASES = 3


def list_containers(plan: Plan) -> list[ContainerSpec]:
    return list(dict.fromkeys(step.container for step in plan.all_steps if step.container))


def list_setup_script_paths(recipe: Recipe, plan: Plan) -> list[str]:
    """Return the host paths at which the setup script may be."""
    baked = [image.baked_script for image in plan.images.values() if image.baked_script]
    container_scripts = [(c, c.setup_script) for c in list_containers(plan) if c.setup_script]
    first = next(filter(None, (*baked, *(resolve_host_path(c, script) for c, script in container_scripts))), None)
    if first is None:
        return []
    name = recipe.setup_script or os.path.basename(first)
    return [first, f"{first.removesuffix(name)}patches/{name}"]


def list_benchmark_files(plan: Plan) -> Iterator[str]:
    """Yield the host paths of the benchmark's scripts and datasets that are in mounted directories."""
    for point in plan.benchmark.points:
        if point.step and point.step.container and plan.benchmark.type == "custom":
            arguments = point.step.argv[-1].split()[:2]
            script = (
                arguments[-1]
                if arguments[:1] in (["bash"], ["sh"], ["python"], ["python3"])
                else "".join(arguments[:1])
            )
            if script.endswith((".sh", ".py")) and (path := resolve_host_path(point.step.container, script)):
                yield path
        if point.load and point.load.dataset_path and plan.benchmark.container:
            yield from filter(None, [resolve_host_path(plan.benchmark.container, point.load.dataset_path)])


def _list_checked_paths(recipe: Recipe, plan: Plan, cluster: ClusterConfig) -> set[str]:
    paths = {mount.source for container in list_containers(plan) for mount in container.mounts}
    paths |= {image.reference for image in plan.images.values()}
    paths |= {
        *list_setup_script_paths(recipe, plan),
        *list_benchmark_files(plan),
        plan.model.source if plan.model else "",
    }
    if recipe.model.path not in cluster.model_paths:
        # If these paths exist, this host is on the cluster and does not merely have its cluster file.
        paths |= set(islice(cluster.model_paths.values(), _MAX_PROBED_ALIASES))
    return {path for path in paths if path.startswith("/") and not placeholders.PATTERN.search(path)}


async def _load_checkpoint(plan: Plan, prepared: PreparedArtifacts, cache: FactCache) -> CheckpointInfo | MissingFact:
    source = plan.model.source if plan.model else ""
    if source.startswith("hf:") and not prepared.model_path.startswith("/"):
        return MissingFact("the model is not downloaded yet")
    return await cache.get_checkpoint(prepared.model_path or source) if source else MissingFact("there is no model")


async def _load_inspections(
    recipe: Recipe,
    plan: Plan,
    cluster: ClusterConfig,
    env: Mapping[str, str],
    prepared: PreparedArtifacts,
    cache: FactCache,
) -> dict[str | None, PackageInspection | MissingFact]:
    inspections: dict[str | None, PackageInspection | MissingFact] = {}
    for key, planned in plan.images.items():
        image = prepared.images.get(key)
        if image and image.inspection:
            inspections[key] = await cache.get_image_inspection(image.inspection)
        else:
            inspections[key] = MissingFact(
                f"{planned.reference} {'could not be inspected' if image else 'is not imported yet'}"
            )
    # Inspecting the host's Python takes seconds, so do it only if the recipe has flags or versions to check.
    roles = {name for name, role in recipe.roles.get_present().items() if role.args and not plan.rehearsal}
    roles |= {"frontend"} if recipe.frontend.args else set()
    roles |= set(WORKER_ROLES) if recipe.identity and recipe.identity.frameworks else set()
    commands = [parse_program(step.argv) for step in plan.steps if step.container is None and step.role in roles]
    programs = {command[0] for command in commands if command}
    if programs:
        inspections[None] = await cache.get_host_inspection(cluster, env, programs)
    return inspections


async def collect_facts(
    variant: RecipeVariant,
    plan: Plan,
    cluster: ClusterConfig,
    env: Mapping[str, str],
    prepared: PreparedArtifacts | None,
    cache: FactCache,
) -> CheckContext:
    recipe = variant.recipe
    async with open_task_group() as group:
        slurm = group.create_task(cache.get_slurm_facts(plan, env))
        paths = {path: await cache.get_path_status(path) for path in _list_checked_paths(recipe, plan, cluster)}
        prepared = prepared or await cache.find_prepared_artifacts(plan, cluster, env)
        checkpoint = await _load_checkpoint(plan, prepared, cache)
        inspections = await _load_inspections(recipe, plan, cluster, env, prepared, cache)
    return CheckContext(
        recipe=recipe,
        schema=variant.schema,
        plan=plan,
        cluster=cluster,
        env={**env, **cluster.env},
        roles=tuple(collect_role_settings(recipe, plan)),
        checkpoint=checkpoint,
        model_revision=prepared.model_revision,
        inspections=inspections,
        slurm=slurm.result(),
        paths=paths,
    )
