"""Checks the job against the cluster: Slurm's limits, paths and environment variables."""

import re

from orchestrator.checks.context import UNKNOWN_WORKFLOW_ENV, CheckContext, MissingFact
from orchestrator.checks.fact_collection import list_benchmark_files, list_containers, list_setup_script_paths
from orchestrator.checks.registry import RuleResults, RuleViolation, make_error, make_warning, rule
from orchestrator.config.problems import find_closest_match
from orchestrator.config.yaml_tree import KeyPath
from orchestrator.host.installation import is_stale_staging
from orchestrator.slurm.errors import SubmitRefusedError
from orchestrator.slurm.hostlist import expand_hostlist
from orchestrator.slurm.parsing import format_duration, parse_duration_s

# A QOS or a reservation can override a partition's limits, so `sbatch --test-only` decides.
_LIMIT_OVERRIDE_DIRECTIVES = ("qos", "reservation")
_NODE_LOCAL_HINT = "If it exists only on the nodes, waive this rule: they check it before the weights load."
# These belong to each machine's own system, so the login node's say nothing about the compute nodes'.
_NODE_LOCAL_DIRECTORIES = ("/dev/", "/etc/", "/lib/", "/lib64/", "/run/", "/sys/", "/usr/", "/var/")
# The shell's syntax for a required variable: ${NAME:?}.
_REQUIRED_VARIABLE_PATTERN = re.compile(r"\$\{(\w+):?\?")


@rule("partition-nodes")
def check_partition_nodes(context: CheckContext) -> RuleResults:
    if isinstance(context.slurm, MissingFact):
        yield context.slurm
        return
    keys: KeyPath = ("roles", context.roles[-1].name, "nodes") if context.roles else ("services",)
    directives, node_count = context.plan.sbatch[0], context.plan.nodes
    partitions = context.list_partitions(directives)
    if not partitions or any(context.list_partitions(part) != partitions for part in context.plan.sbatch):
        return
    excluded = set(expand_hostlist(directives.get("exclude", "")))
    pools = [[n for n in context.list_nodes([p]) if n.name not in excluded] for p in partitions]
    partition, pool = max(zip(partitions, pools, strict=True), key=lambda pair: len(pair[1]))
    excluded_count = len(partition.nodes) - len(pool)
    fix = "Use fewer workers, exclude fewer nodes, or choose another partition."
    prefix = f"the job needs {node_count} nodes, and partition {partition.name}"
    if node_count > len(pool):
        exclusion_text = f" after {excluded_count} excluded" if excluded_count else ""
        yield make_error(keys, f"{prefix} has {len(pool)}{exclusion_text}, so it would never start", fix)
    elif all(p.max_nodes is not None and node_count > p.max_nodes for p in partitions):
        yield RuleViolation(
            keys,
            f"{prefix} allows a job {partition.max_nodes}, so it would never start",
            fix,
            is_error=directives.keys().isdisjoint(_LIMIT_OVERRIDE_DIRECTIVES),
        )
    elif node_count > (usable := sum(node.is_usable for node in pool)):
        yield make_warning(
            keys, f"{prefix} has {usable} that are not down or drained, so it waits until more are available", fix
        )
    elif not any(p.is_up for p in partitions):
        yield make_warning(("slurm", "partition"), f"partition {partition.name} is down, so the job waits", fix)


@rule("partition-time")
def check_partition_time(context: CheckContext) -> RuleResults:
    if isinstance(context.slurm, MissingFact):
        yield context.slurm
    for directives in context.plan.sbatch:
        partitions, requested_s = (context.list_partitions(directives), parse_duration_s(directives.get("time", "1")))
        limits = [p.max_time_s for p in partitions if p.max_time_s is not None]
        if limits and len(limits) == len(partitions) and (requested_s is None or requested_s > max(limits)):
            yield RuleViolation(
                (
                    ("sbatch_directives", "time")
                    if "time" in context.recipe.sbatch_directives
                    else ("slurm", "time_limit")
                ),
                f"the time limit {directives['time']} exceeds partition {partitions[0].name}'s "
                f"{format_duration(max(limits))}, so the job would never start",
                "Lower `slurm.time_limit`, or choose another partition.",
                is_error=directives.keys().isdisjoint(_LIMIT_OVERRIDE_DIRECTIVES),
            )


@rule("sbatch")
def check_sbatch(context: CheckContext) -> RuleResults:
    if isinstance(context.slurm, MissingFact):
        yield context.slurm
    elif isinstance(submit_error := context.slurm.submit_error, SubmitRefusedError):
        error_text = submit_error.what.lower()
        mentioned_keys: list[KeyPath] = [
            ("sbatch_directives", key) for key in context.recipe.sbatch_directives if key.lower() in error_text
        ]
        mentioned_keys += [
            ("slurm", key) for key in ("partition", "account", "time_limit") if key.split("_")[0] in error_text
        ]
        fix = submit_error.hint or "Correct `sbatch_directives`, `slurm` or the cluster's defaults."
        yield make_error(mentioned_keys[0] if mentioned_keys else ("sbatch_directives",), submit_error.what, fix)
    elif submit_error:
        yield MissingFact(submit_error.what)


@rule("staged-version")
def check_staged_version(context: CheckContext) -> RuleResults:
    python = context.cluster.python or ""
    if is_stale_staging(python):
        yield make_error(
            (), f"{python} was staged for another version of slurmserve", "Run `slurmserve cluster setup` again."
        )


@rule("model-path")
def check_model_path(context: CheckContext) -> RuleResults:
    model, recipe_path = context.plan.model, context.recipe.model.path
    if model is None or model.source.startswith("hf:") or not context.cluster.preflight:
        return
    status, aliases = context.paths.get(model.source, "unknown"), context.cluster.model_paths
    is_bare = recipe_path not in aliases and not recipe_path.startswith(("/", ".", "~", "$"))
    if status == "exists":
        return
    is_on_cluster = not isinstance(context.slurm, MissingFact) or any(
        context.paths.get(path) == "exists" for path in aliases.values()
    )
    if is_bare and (aliases or is_on_cluster):
        match = find_closest_match(recipe_path, aliases, cutoff=0.8)
        fix = f"Did you mean `{match}`? If not, add" if match else "Add"
        yield RuleViolation(
            ("model", "path"),
            f"`{recipe_path}` is neither a model alias of this cluster nor a directory here",
            f"{fix} it to the cluster's `model_paths`, or write `hf:<repo>`.",
            is_error=is_on_cluster,
        )
    elif status == "missing" and not is_bare:
        yield make_error(
            ("model", "path"), f"the model directory {model.source} does not exist", f"Correct it. {_NODE_LOCAL_HINT}"
        )
    else:
        yield MissingFact(f"{model.source} cannot be read from here")


def _check_file(context: CheckContext, path: str, keys: KeyPath, message: str) -> RuleResults:
    if context.paths.get(path) == "missing":
        yield make_error(keys, message, "Correct the path.")
    elif context.paths.get(path) == "unknown":
        yield MissingFact(f"{path} cannot be read from here")


@rule("image-file")
def check_image_file(context: CheckContext) -> RuleResults:
    for image in context.plan.required_images.values() if context.cluster.preflight else ():
        message = f"the image {image.reference} does not exist"
        yield from _check_file(context, image.reference, ("model", "container"), message)


@rule("mount")
def check_mounts(context: CheckContext) -> RuleResults:
    recipe = context.recipe
    model = context.plan.model.source if context.plan.model else None
    for unique_mount in dict.fromkeys(
        mount for container in list_containers(context.plan) for mount in container.mounts
    ):
        status = context.paths.get(unique_mount.source, "exists")
        if status == "exists" or unique_mount.source == model:
            continue
        keys: list[KeyPath] = [
            ("container_mounts", k) for k, v in recipe.container_mounts.items() if v == unique_mount.target
        ]
        keys += [("extra_mount",) for text in recipe.extra_mount if unique_mount.target in text.split(":")[1:]]
        mount_text = f"{unique_mount.source}, the mount for {unique_mount.target},"
        is_node_local = unique_mount.source.startswith(_NODE_LOCAL_DIRECTORIES) or not context.cluster.preflight
        # Without Slurm, this may be another machine that only has the cluster's file.
        is_other_site = not keys and unique_mount.target in context.cluster.default_mounts.values()
        if is_node_local or (is_other_site and isinstance(context.slurm, MissingFact)):
            yield MissingFact(f"{unique_mount.source} cannot be read from here")
        elif status == "missing":
            message = f"{mount_text} does not exist, so no container can start"
            yield make_error(keys[0] if keys else (), message, f"Make it, or remove the mount. {_NODE_LOCAL_HINT}")
        elif keys:
            message = f"{mount_text} cannot be seen from here. Unless the nodes have it, no container can start"
            yield make_warning(keys[0], message, f"Check the path. {_NODE_LOCAL_HINT}")
        else:
            yield MissingFact(f"{unique_mount.source} cannot be read from here")


@rule("script")
def check_scripts(context: CheckContext) -> RuleResults:
    script_paths = list_setup_script_paths(context.recipe, context.plan)
    statuses = [context.paths.get(script_path, "unknown") for script_path in script_paths]
    if (
        context.recipe.setup_script
        and not script_paths
        and list_containers(context.plan)
        and not context.plan.rehearsal
    ):
        yield MissingFact("the cluster gives no `configs_dir`")
    elif script_paths and "exists" not in statuses:
        if "missing" in statuses or context.paths.get(context.cluster.configs_dir or "") == "exists":
            message = f"the setup script {script_paths[0]} does not exist, so the engines would run without it"
            yield make_error(("setup_script",), message, "Put it there, or remove `setup_script`.")
        else:
            yield MissingFact(f"{script_paths[0]} cannot be read from here")
    keys = ("benchmark", "command" if context.recipe.benchmark.command else "dataset_path")
    for path in list_benchmark_files(context.plan):
        message = f"{path} does not exist, so the benchmark fails after bring-up"
        yield from _check_file(context, path, keys, message)


@rule("required-env")
def check_required_env(context: CheckContext) -> RuleResults:
    if context.plan.rehearsal:
        return
    recipe = context.recipe
    variables = context.client_env
    for point in context.plan.benchmark.points:
        variables |= point.step.env if point.step else {}
    required = dict.fromkeys(context.plan.policy.required_env, ("policy", "required_env"))
    for name in _REQUIRED_VARIABLE_PATTERN.findall(recipe.benchmark.command or ""):
        if not re.search(rf"\b{name}=|\b(source|read|for)\b|(^|[\s;])\. ", recipe.benchmark.command or ""):
            required[name] = ("benchmark", "command")
    for name, keys in required.items():
        if not variables.get(name) and context.awaits_workflow_env:
            yield UNKNOWN_WORKFLOW_ENV
        elif not variables.get(name):
            message = f"the benchmark needs the variable {name}, which is not set, and would fail after bring-up"
            yield make_error(keys, message, "Export it, or set it in `benchmark.env`.")
