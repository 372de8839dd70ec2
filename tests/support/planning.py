"""Plans for recipes that are written as dictionaries."""

import yaml

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.recipes import Rejected, load_text
from orchestrator.planner.planning import build_plan
from orchestrator.planner.preview import build_preview
from orchestrator.planner.request import PlanRequest
from tests.support.jobs import merge_layers

BASE_RECIPE = {
    "schema": 2,
    "name": "test",
    "model": {"path": "/models/llama", "container": "/images/engine.sqsh"},
    "resources": {"gpus_per_node": 8},
    "dynamo": {"source": {"pypi": "1.4.2"}},
    "frontend": {"enable_multiple_frontends": False},
    "benchmark": {"type": "sa-bench", "isl": 1024, "osl": 128, "concurrencies": [4]},
}
AGGREGATED_ROLES = {"agg": {"nodes": 1, "workers": 1}}
DISAGGREGATED_ROLES = {"prefill": {"nodes": 1, "workers": 1}, "decode": {"nodes": 1, "workers": 1}}


def make_recipe(**keys):
    """Return BASE_RECIPE with these keys. `roles` and a benchmark with a `type` replace their block whole."""
    replaced_blocks = {"roles": keys.pop("roles", AGGREGATED_ROLES)}
    if "type" in keys.get("benchmark", {}):
        replaced_blocks["benchmark"] = keys.pop("benchmark")
    return merge_layers(BASE_RECIPE, keys) | replaced_blocks


def plan_recipe(document, cluster=None, env=None, **request):
    (variant,) = load_text(yaml.safe_dump(document, sort_keys=False), name="recipe.yaml")
    if isinstance(variant, Rejected):
        raise variant.error
    cluster_config = ClusterConfig.from_data(cluster or {})
    return build_plan(variant, cluster_config, PlanRequest(env=env or {}, cwd="/home/user", **request))


def preview_recipe(document, cluster=None, env=None, **request):
    """Node N is n0<N+1>, at 10.0.0.<N+1>."""
    planned = plan_recipe(document, cluster, env, **request)
    return build_preview(planned, env or {})


def index_steps(planned):
    return {step.name: step for step in planned.steps}


def parse_argv(argv):
    """Return each flag's values. A repeated flag's last occurrence counts."""
    flags, values = {}, []
    for argument in argv:
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            values = flags[name] = [value] if equals else []
        else:
            values.append(argument)
    return flags


def make_agg_roles(**keys):
    return {"agg": {"nodes": 1, "workers": 1, **keys}}
