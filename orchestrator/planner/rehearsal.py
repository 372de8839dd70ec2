"""A rehearsal: a recipe's nodes, frontends, nginx and infra, with mockers where its engines would run.

Mockers run only under Dynamo, so Dynamo's frontend replaces any other. Each node of a worker runs a
mocker of its own, which shows that every one of them can register and serve.
"""

from typing import Any

from orchestrator.config.benchmark import BenchmarkConfig
from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.frontend import FrontendConfig
from orchestrator.config.recipe import Recipe
from orchestrator.config.roles import DynamoConfig, EngineConfig, RoleConfig
from orchestrator.config.services import ServiceConfig
from orchestrator.frontends.base import FrontendPlugin
from orchestrator.frontends.registry import find_frontend, uses_dynamo
from orchestrator.planner.containers import NO_IMAGE, resolve_image_reference
from orchestrator.planner.request import PlanRequest
from orchestrator.planner.synthetic import remove_synthetic_acceptance

TOKENIZER = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
# Other flags concern the real model, or a Dynamo that a lab does not have.
_ROUTING_FLAGS = ("router-mode", "router-session-affinity-ttl-secs")
_ROUTER_KEYS = ("router_policy_config", "worker_selection", "epp_config")
_KEPT_POLICY_KEYS = ("max_attempts", "priority", "reuse", "setup", "waive")


def build_rehearsal_recipe(recipe: Recipe, cluster: ClusterConfig, request: PlanRequest) -> tuple[Recipe, list[str]]:
    """Return the recipe to run in the original's layout, and a warning for each part that it omits."""
    recipe = remove_synthetic_acceptance(recipe)
    frontend = find_frontend(recipe)
    warnings = [f"Dynamo's frontend stands in for {frontend.name}"] if frontend and not frontend.uses_dynamo else []
    roles = {name: _convert_role(role) for name, role in recipe.roles.get_present().items()}
    changes: dict[str, Any] = {
        "model": recipe.model.with_changes(path=TOKENIZER, stage_dir=None, hf_snapshot_path=None),
        "engine": EngineConfig(type="mocker", enable_prefix_caching=False),
        "roles": recipe.roles.with_changes(**roles),
        "frontend": _convert_frontend(recipe.frontend, frontend) if frontend else recipe.frontend,
        "dynamo": recipe.dynamo.with_changes(sidecar=False) if uses_dynamo(recipe) else DynamoConfig(),
        "benchmark": _build_benchmark(recipe.benchmark) if roles else recipe.benchmark,
        "services": tuple(
            service
            for service in recipe.services
            if not (roles and service.terminal) and not (frontend and service.type == frontend.service_type)
        ),
        "policy": {key: value for key, value in recipe.policy.items() if key in _KEPT_POLICY_KEYS},
        **dict.fromkeys(("post_eval", "identity", "profiling", "telemetry", "observability")),
    }
    if omitted_flags := [f"--{flag}" for flag in recipe.frontend.args if flag not in changes["frontend"].args]:
        warnings.append(f"the frontend runs without {', '.join(omitted_flags)}")
    if omitted_keys := [f"`{key}`" for key in _ROUTER_KEYS if getattr(recipe.frontend, key) is not None]:
        warnings.append(f"the frontend runs without {', '.join(omitted_keys)}")
    recipe = recipe.with_changes(**changes)
    if cluster.fake_gpus and resolve_image_reference(recipe.model.container, cluster, request) != NO_IMAGE:
        recipe = _adapt_to_lab(recipe)
        warnings.append("a lab has no use for the recipe's images, mounts, set-up, variables and Slurm settings")
    return recipe, [f"rehearsal: {warning}" for warning in warnings]


def _convert_role(role: RoleConfig) -> RoleConfig:
    return role.with_changes(
        args={}, extra_args=(), kv_events=None, engine=None, sidecar=None, mooncake_store_config={}
    )


def _convert_frontend(frontend: FrontendConfig, plugin: FrontendPlugin) -> FrontendConfig:
    is_dynamo = plugin.uses_dynamo
    has_replicas = frontend.enable_multiple_frontends and plugin.supports_replicas
    return frontend.with_changes(
        type="dynamo",
        enable_multiple_frontends=has_replicas,
        args={flag: value for flag, value in frontend.args.items() if is_dynamo and flag in _ROUTING_FLAGS},
        container_image=None,
        **dict.fromkeys(_ROUTER_KEYS),
    )


def _build_benchmark(original: BenchmarkConfig) -> BenchmarkConfig:
    return BenchmarkConfig(
        type="sa-bench",
        placement=original.placement,
        isl=128,
        osl=16,
        concurrencies=(8,),
        num_prompts_mult=8,
        num_warmup_mult=1,
    )


def _adapt_to_lab(recipe: Recipe) -> Recipe:
    """Remove everything that depends on the recipe's own cluster and images."""
    cleared_keys: dict[str, Any] = {"env": {}, "srun_options": {}, "container": None}
    roles = {name: role.with_changes(**cleared_keys) for name, role in recipe.roles.get_present().items()}
    services = tuple(
        ServiceConfig(name=service.name, type=service.type, placement=service.placement, options=service.options)
        for service in recipe.services
        if service.enabled and service.type in ("etcd", "nats")
    )
    return Recipe(
        name=recipe.name,
        model=recipe.model.with_changes(container=NO_IMAGE),
        resources=recipe.resources,
        engine=recipe.engine,
        roles=recipe.roles.with_changes(**roles),
        frontend=recipe.frontend.with_changes(
            env={}, container_image=None, nginx_container=NO_IMAGE, numa_bind=(), nginx_raise_ulimit=False
        ),
        dynamo=recipe.dynamo,
        benchmark=recipe.benchmark,
        services=services,
        policy=recipe.policy,
    )
