"""Digests that group similar plans, for deployment reuse, `--resume`, estimates and holding sweep members."""

from collections.abc import Mapping

from orchestrator import __version__
from orchestrator.daemon.inputs.records import compute_digest
from orchestrator.daemon.inputs.variables import select_variables
from orchestrator.daemon.storage.job_record import JobDigests
from orchestrator.model.plan import Plan
from orchestrator.planner.fingerprint import compute_benchmark_digest, compute_deployment_digest


def compute_job_digests(plan: Plan, env: Mapping[str, str], *, keeps_nodes: bool = False) -> JobDigests:
    """Equal digests only select candidates. `collect_inputs` decides whether two jobs have equal inputs."""
    deployment = compute_deployment_digest(plan)
    return JobDigests(
        deployment=compute_digest(deployment, select_variables(env, plan.policy.ignored_inputs)),
        work=compute_digest(deployment, compute_benchmark_digest(plan)),
        image=compute_digest(plan.images, plan.gpu_type),
        model=compute_digest(plan.model),
        allocation=_compute_allocation_digest(plan, env) if keeps_nodes and _can_keep_nodes(plan) else "",
    )


def can_share_deployment(plan: Plan) -> bool:
    """Return whether the job may run on another job's deployment, and other jobs on its own."""
    is_benchmarked = plan.serving is not None and not _has_terminal_steps(plan)
    return is_benchmarked and plan.policy.allows_sharing(plan.benchmark.type) and not _has_named_client_container(plan)


def _has_named_client_container(plan: Plan) -> bool:
    """Whether a command needs the filesystem of `prepare_command` or of the servers. Only a bring-up creates it."""
    containers = (point.step.container for point in plan.benchmark.points if point.step)
    return any(container and (container.is_prepared or container.shared_as) for container in containers)


def _can_keep_nodes(plan: Plan) -> bool:
    """A job that only serves would use up the rest of any allocation."""
    return plan.policy.reuse and bool(plan.benchmark.points or _has_terminal_steps(plan))


def _compute_allocation_digest(plan: Plan, env: Mapping[str, str]) -> str:
    """The version is included, since the supervisor of one job has to read the plan of another."""
    return compute_digest(
        plan.allocation_directives,
        {name: value for name, value in env.items() if name.startswith("SBATCH_") or name == "SLURM_CONF"},
        (plan.gpus_per_node, plan.gpu_type, plan.rehearsal),
        sorted({image.reference for image in plan.images.values()}),
        plan.model,
        __version__,
    )


def _has_terminal_steps(plan: Plan) -> bool:
    return any(step.lifetime == "terminal" for step in plan.steps)
