"""The images and models that a plan requires, and their state in the cache.

The imports are lazy, so a plan without images or hub models loads none of the cache's modules.
"""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from orchestrator.host.base import Host
from orchestrator.model.plan import ModelSpec, Plan
from orchestrator.model.prepared import PreparedArtifacts
from orchestrator.model.records import replace
lazy from orchestrator.config.cluster_model import ClusterConfig
lazy from orchestrator.images.errors import ImageError
lazy from orchestrator.images.models import find_recipe_hub_cache
lazy from orchestrator.images.remote_call import LoginNode, build_cache_settings
lazy from orchestrator.images.resolution import ArtifactRequirements, get_versions, look_up_requirements


def _find_hub_model(plan: Plan) -> ModelSpec | None:
    return plan.model if plan.model and plan.model.source.startswith("hf:") else None


def build_requirements(plan: Plan, cluster: ClusterConfig, env: Mapping[str, str]) -> ArtifactRequirements:
    return ArtifactRequirements(
        settings=build_cache_settings(cluster),
        images=plan.images,
        model=_find_hub_model(plan),
        extra_models=plan.extra_models,
        hub=find_recipe_hub_cache(plan, {**env, **cluster.env}),
        setup_script=plan.labels.get("setup_script"),
    )


def add_local_model(prepared: PreparedArtifacts, plan: Plan) -> PreparedArtifacts:
    if plan.model is None or _find_hub_model(plan):
        return prepared
    return replace(prepared, model_path=plan.model.source, model_revision=plan.model.revision)


async def fulfil_requirements(
    plan: Plan,
    requirements: ArtifactRequirements,
    fulfil: Callable[[ArtifactRequirements], Awaitable[PreparedArtifacts]],
) -> PreparedArtifacts:
    """Call `fulfil`. After an ImageError, call it again without the images of optional exporters."""
    try:
        prepared = await fulfil(requirements)
    except ImageError as error:
        if not (optional_keys := plan.images.keys() - plan.required_images.keys()):
            raise
        # If the error concerned a required image or a model, this raises it again.
        prepared = await fulfil(replace(requirements, images=plan.required_images))
        note = f"the job runs without {', '.join(sorted(optional_keys))}: {str(error).splitlines()[0]}"
        prepared = replace(prepared, notes=(*prepared.notes, note))
    return add_local_model(prepared, plan)


async def find_cached_artifacts(
    plan: Plan, cluster: ClusterConfig, *, host: Host, env: Mapping[str, str]
) -> PreparedArtifacts:
    """Return the plan's cached artifacts without a network request. Tags keep their last resolved digests."""
    if not (plan.images or plan.extra_models or _find_hub_model(plan)):
        return add_local_model(PreparedArtifacts(), plan)
    lookup = await LoginNode(cluster, host, env).call_function(
        look_up_requirements, replace(build_requirements(plan, cluster, env), offline=True)
    )
    return add_local_model(lookup.prepared, plan)


async def resolve_versions(
    plan: Plan, cluster: ClusterConfig, *, host: Host, env: Mapping[str, str]
) -> PreparedArtifacts:
    """Return the digests and commits that preparation would use now, without importing or downloading.

    Paths are empty. A model whose commit is unknown has no revision, or is omitted from `extra_models`.
    Raises ImageError or HostUnreachableError.
    """
    if not (plan.images or plan.extra_models or _find_hub_model(plan) or plan.labels.get("setup_script")):
        return add_local_model(PreparedArtifacts(), plan)
    read_versions = partial(LoginNode(cluster, host, env).call_function, get_versions)
    return await fulfil_requirements(plan, build_requirements(plan, cluster, env), read_versions)
