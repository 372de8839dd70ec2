"""Everything that is decided before the first step is planned."""

from collections.abc import Mapping

from msgspec import Struct

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.recipe import Recipe
from orchestrator.engines.dynamo import DynamoCapabilities, find_dynamo_version, get_dynamo_capabilities
from orchestrator.frontends.registry import uses_dynamo
from orchestrator.model.policy import JobPolicy
from orchestrator.model.records import replace
from orchestrator.planner.containers import NO_IMAGE, resolve_image_reference
from orchestrator.planner.placement import NodeLayout
from orchestrator.planner.request import PlanRequest

# The share of failed requests that the scripts which call `srtctl apply` accept. They judge a custom command's
# results themselves, and AgentX allows 10%.
_SRTCTL_MAX_FAILED_SHARE = 0.05
_SRTCTL_CUSTOM_MAX_FAILED_SHARE = 0.1


class PlanInputs(Struct, frozen=True, kw_only=True):
    recipe: Recipe
    cluster: ClusterConfig
    request: PlanRequest
    layout: NodeLayout
    policy: JobPolicy
    gpu_type: str
    inherited_env: Mapping[str, str]
    """The submitter's variables, overridden by the cluster's. Every step inherits them."""
    uses_dynamo: bool
    dynamo_version: str | None
    dynamo: DynamoCapabilities
    is_evaluation: bool
    """The deployment's answers are scored."""


def resolve_inputs(
    recipe: Recipe, cluster: ClusterConfig, request: PlanRequest, layout: NodeLayout, *, is_evaluation: bool
) -> PlanInputs:
    reference = resolve_image_reference(recipe.model.container, cluster, request)
    dynamo_version = cluster.dynamo_version
    if reference != NO_IMAGE:
        has_setup_script = bool(request.setup_script or recipe.setup_script)
        dynamo_version = find_dynamo_version(recipe, reference, has_setup_script=has_setup_script)
    return PlanInputs(
        recipe=recipe,
        cluster=cluster,
        request=request,
        layout=layout,
        policy=_resolve_policy(recipe, cluster, request),
        gpu_type=recipe.resources.gpu_type or cluster.default_gpu_type or "",
        inherited_env={**request.env, **cluster.env},
        uses_dynamo=uses_dynamo(recipe),
        dynamo_version=dynamo_version,
        dynamo=get_dynamo_capabilities(dynamo_version),
        is_evaluation=is_evaluation,
    )


def _resolve_policy(recipe: Recipe, cluster: ClusterConfig, request: PlanRequest) -> JobPolicy:
    policy = cluster.resolve_policy(recipe)
    if request.rehearse:
        policy = replace(policy, search=None, repeats=1, min_score=None, required_env=())
    if request.srtctl or request.for_launcher:
        share = _SRTCTL_CUSTOM_MAX_FAILED_SHARE if recipe.benchmark.type == "custom" else _SRTCTL_MAX_FAILED_SHARE
        policy = replace(policy, max_failed_share=(cluster.policy | recipe.policy).get("max_failed_share", share))
    if request.srtctl:
        policy = replace(policy, max_attempts=1, restarts_in_allocation=0, reuse=False)
    return policy
