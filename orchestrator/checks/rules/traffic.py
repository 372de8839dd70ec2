"""Checks for settings with which a run succeeds with a wrong result, or loses requests."""

import re

from orchestrator.checks.context import UNKNOWN_WORKFLOW_ENV, CheckContext
from orchestrator.checks.registry import RuleResults, RuleViolation, make_error, make_note, make_warning, rule
from orchestrator.config.yaml_tree import KeyPath
from orchestrator.engines.arguments import normalize_flag_name, parse_number
from orchestrator.model.plan import WORKER_ROLES
from orchestrator.planner.synthetic import find_synthetic_settings
from orchestrator.slurm.parsing import parse_duration_s

_ACCURACY_BENCHMARKS = ("gsm8k", "gpqa", "mmlu", "longbenchv2", "lm-eval")
# A token id and its comma take six bytes. With the rest of a request, 10 to 15 have been seen.
_NATS_BYTES_PER_TOKEN = (6, 15)
# Time limits are generous. With no DURATION given, a TTL of this length is taken to be enough.
_LONG_RUN_S = 4 * 3600
# A shorter TTL is not meant to keep a session on its worker between turns.
_MIN_AFFINITY_TTL_S = 10
_MIB = 1 << 20
_AFFINITY_TTL_FLAG = "router-session-affinity-ttl-secs"
_AFFINITY_VARIABLE = "DYN_ROUTER_SESSION_AFFINITY_TTL_SECS"


def _locate_setting(context: CheckContext, name: str) -> KeyPath:
    for role in reversed(context.real_engine_roles):
        if name in role.config.env:
            return "roles", role.name, "env", name
        if name in str(role.args.get_value("speculative-config")):
            return role.locate_arg("speculative-config")
    return "environment", name


@rule("synthetic-acceptance")
def check_synthetic_acceptance(context: CheckContext) -> RuleResults:
    # These variables make a custom command run an evaluation.
    variables = context.recipe.environment | context.recipe.benchmark.env
    is_scored = context.recipe.benchmark.type in _ACCURACY_BENCHMARKS or (
        context.plan.benchmark.type == "custom"
        and any(variables.get(name, "").lower() == "true" for name in ("EVAL_ONLY", "RUN_EVAL"))
    )
    # The planner removes the setting from an evaluation, but a recipe that sets both is a mistake.
    settings = (
        find_synthetic_settings(context.recipe, {}) if is_scored else context.plan.labels.get("synthetic_acceptance")
    )
    if not settings or not context.roles:
        return
    name = min(settings)
    prefix, keys = f"{name}={settings[name]} fakes speculative acceptance", _locate_setting(context, name)
    if is_scored:
        yield make_error(keys, f"{prefix}, under which an accuracy score means nothing", "Remove it from this recipe.")
    else:
        message = f"{prefix}: the throughput is synthetic, and the output text is wrong"
        # A recipe sets it on purpose. An exported variable may be left over from another experiment.
        make_violation = make_note if name in find_synthetic_settings(context.recipe, {}) else make_warning
        yield make_violation(keys, message, "Compare only with runs that have the same value. Results record it.")


@rule("nats-payload")
def check_nats_payload(context: CheckContext) -> RuleResults:
    config = context.plan.files.get("nats.conf")
    planes = [context.recipe.dynamo.request_plane, *(role.env.get("DYN_REQUEST_PLANE") for role in context.roles)]
    if config is None or "nats" not in planes:
        return
    isl = max((point.isl or 0 for point in context.plan.benchmark.points), default=0)
    keys: KeyPath = ("benchmark", "isl")
    if is_upper_bound := not isl and context.plan.benchmark.type != "manual" and bool(context.roles):
        # A custom command's prompts are unknown, so the context length is the only bound.
        isl, keys = int(context.roles[0].args.context_length or 0), context.roles[0].locate_arg("context")
    match = re.search(r"^max_payload: (\d+)", config, re.MULTILINE)
    limit = int(match[1]) if match else _MIB
    min_bytes, max_bytes = (isl * bytes_per_token for bytes_per_token in _NATS_BYTES_PER_TOKEN)
    if max_bytes > limit:
        yield RuleViolation(
            keys,
            f"a prompt of {isl} tokens takes up to {max_bytes / _MIB:.1f} MiB on the NATS request plane, whose "
            f"maximum payload is {limit / _MIB:g} MiB: requests time out, and only NATS logs why",
            "Set the `nats` service's `options.max_payload_mb` (schema 1: `infra.nats_max_payload_mb`) to "
            f"{max_bytes // _MIB + 1} or more.",
            is_error=min_bytes > limit and not is_upper_bound,
        )


@rule("session-affinity")
def check_session_affinity(context: CheckContext) -> RuleResults:
    recipe, serving = context.recipe, context.plan.serving
    key = next((key for key in recipe.frontend.args if normalize_flag_name(key) == _AFFINITY_TTL_FLAG), "")
    variables = {**context.env, **recipe.environment, **recipe.frontend.env}
    ttl = parse_number(recipe.frontend.args[key] if key else variables.get(_AFFINITY_VARIABLE))
    block: KeyPath = ("frontend", "env") if _AFFINITY_VARIABLE in recipe.frontend.env else ("environment",)
    keys = ("frontend", "args", key) if key else (*block, _AFFINITY_VARIABLE)
    if not ttl or ttl < _MIN_AFFINITY_TTL_S or serving is None or context.plan.rehearsal:
        return
    duration = parse_number(recipe.benchmark.env.get("DURATION", context.env.get("DURATION")))
    limit = parse_duration_s(context.plan.sbatch[0].get("time", "")) or _LONG_RUN_S
    run_s = duration or min(limit, _LONG_RUN_S)
    if ttl < run_s and not duration and recipe.benchmark.concurrencies and context.awaits_workflow_env:
        yield UNKNOWN_WORKFLOW_ENV  # The workflow that chose the concurrencies also sets DURATION.
    elif ttl < run_s:
        yield make_warning(
            keys,
            f"the session affinity TTL is {ttl:.0f} s, and the run may last {duration or limit:.0f} s: a "
            "session that loses its worker loses its cache hits, and nothing reports it",
            "Set the TTL above the length of the run.",
        )
    if len(serving.frontend_urls) > 1 and not recipe.frontend.nginx_session_affinity:
        yield make_warning(
            keys,
            f"each of the {len(serving.frontend_urls)} frontends keeps its own session affinity, and nginx "
            "distributes a session's requests over all of them",
            "Set `frontend.nginx_session_affinity: true`, or `enable_multiple_frontends: false`.",
        )


@rule("topology-label")
def check_topology_label(context: CheckContext) -> RuleResults:
    nodes = len({node for step in context.plan.steps if step.role in WORKER_ROLES for node in step.nodes})
    # "true" on one node is legitimate: launchers set it to select their multi-node script.
    if (
        nodes > 1
        and context.plan.benchmark.type == "custom"
        and context.recipe.benchmark.env.get("IS_MULTINODE", "").lower() == "false"
    ):
        yield make_warning(
            ("benchmark", "env", "IS_MULTINODE"),
            f"IS_MULTINODE labels the results single-node, but the workers span {nodes} nodes",
            'Set it to "true".',
        )
