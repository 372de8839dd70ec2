"""Builds the job's sbatch directives."""

from orchestrator.engines.errors import PlanError
from orchestrator.model.plan import MEMORY_OPTIONS, WORKER_ROLES
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.inputs import PlanInputs

_DEFAULT_TIME_LIMIT = "01:00:00"


def build_directives(builder: PlanBuilder) -> tuple[dict[str, str], ...]:
    """Return the directives of each component of the job."""
    return tuple(_build_component_directives(builder, node_count) for node_count in builder.inputs.layout.components)


def _build_component_directives(builder: PlanBuilder, node_count: int) -> dict[str, str]:
    recipe, cluster, env = builder.inputs.recipe, builder.inputs.cluster, builder.inputs.request.env
    gpus_per_node = builder.inputs.layout.gpus_per_node
    user_directives = cluster.default_sbatch_directives | recipe.sbatch_directives
    if not MEMORY_OPTIONS.isdisjoint(recipe.sbatch_directives):
        # Slurm takes only one way of asking for memory.
        user_directives = {
            k: v for k, v in user_directives.items() if k not in MEMORY_OPTIONS or k in recipe.sbatch_directives
        }
    if user_directives.get("nodes", str(node_count)) != str(node_count) and not builder.inputs.layout.is_provisional:
        raise PlanError(
            f"the nodes directive asks for {user_directives['nodes']}, and the job needs {node_count}",
            at=("sbatch_directives", "nodes"),
            hint="Remove it: the roles give the node count.",
        )
    has_mpi_workers = any(step.mpi and step.role in WORKER_ROLES for step in builder.steps.values())
    tasks_per_node = gpus_per_node if has_mpi_workers else 1
    default_directives = {
        "job-name": env.get("RUNNER_NAME") or None,
        "nodes": str(node_count),
        "ntasks": str(node_count * tasks_per_node),
        "ntasks-per-node": str(tasks_per_node),
        "gpus-per-node": str(gpus_per_node) if cluster.use_gpus_per_node_directive else None,
        "segment": str(node_count) if cluster.use_segment_sbatch_directive else None,
        "exclusive": "" if cluster.use_exclusive_sbatch_directive else None,
        "mem": _compute_memory(builder.inputs) if MEMORY_OPTIONS.isdisjoint(user_directives) else None,
        "account": recipe.slurm.account or cluster.default_account or env.get("SLURM_ACCOUNT") or None,
        "partition": recipe.slurm.partition or cluster.default_partition or env.get("SLURM_PARTITION") or None,
        "time": recipe.slurm.time_limit or cluster.default_time_limit or _DEFAULT_TIME_LIMIT,
    }
    merged = {name: value for name, value in default_directives.items() if value is not None} | user_directives
    excluded = [
        cluster.default_sbatch_directives.get("exclude"),
        user_directives.get("exclude"),
        *cluster.exclude_nodes,
    ]
    if any(excluded):
        merged["exclude"] = ",".join(dict.fromkeys(filter(None, excluded)))
    if not builder.inputs.request.segment:
        merged.pop("segment", None)
        if "segment" in user_directives:
            builder.add_warning(
                "this Slurm has no --segment, so that directive is left out", ("sbatch_directives", "segment")
            )
    return merged


def _compute_memory(inputs: PlanInputs) -> str:
    """Request all of a node's memory, or the share of the job's GPUs. A site's default may be a few GB."""
    cluster, requested_gpus = inputs.cluster, inputs.layout.gpus_per_node
    if cluster.node_memory_gib and cluster.gpus_per_node and requested_gpus < cluster.gpus_per_node:
        return f"{int(cluster.node_memory_gib * 1024 * requested_gpus / cluster.gpus_per_node)}M"
    return "0"
