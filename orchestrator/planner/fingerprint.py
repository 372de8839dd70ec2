"""Digests of the two parts of a plan. The job's name and its recipe's path are in neither."""

import hashlib

import msgspec

from orchestrator.model.plan import Plan
from orchestrator.model.records import replace


def compute_deployment_digest(plan: Plan) -> str:
    """Covers the serving steps with their images, models and generated files, and the allocation."""
    serving_images = {step.container.image for step in plan.steps if step.container}
    return _hash_parts(
        plan.allocation_directives,
        (plan.nodes, plan.gpus_per_node, plan.gpu_type),
        (plan.model, plan.extra_models),
        {key: plan.images[key] for key in serving_images},
        (plan.steps, plan.workers, plan.files, plan.compile_caches),
        plan.serving and replace(plan.serving, deadline_s=0),
        (plan.port_counts, plan.fixed_ports),
        plan.rehearsal,
    )


def compute_benchmark_digest(plan: Plan) -> str:
    """Covers the points, their images, and the policy that repeats and judges them."""
    policy = plan.policy
    return _hash_parts(
        plan.benchmark, plan.images, (policy.repeats, policy.search, policy.max_failed_share, policy.min_score)
    )


def _hash_parts(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:32]
