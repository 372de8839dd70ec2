"""Formats plans and cost estimates."""

import shlex
from collections.abc import Iterator

from orchestrator.cli.output import format_table
from orchestrator.cli.views.text import format_count
from orchestrator.model.plan import WORKER_ROLES, Plan, Step
lazy from orchestrator.model.job import Estimate

PLAN_TABLE_HEADER = ("RECIPE", "NODES", "WORKERS", "BENCHMARK", "POINTS", "WARNINGS")


def format_plan_title(plan: Plan) -> str:
    return plan.recipe if plan.variant == "base" else f"{plan.recipe}:{plan.variant}"


def format_topology(plan: Plan) -> str:
    """Return a summary such as `2 prefill x 4 GPUs, 1 decode x 16 GPUs`."""
    roles = [[worker for worker in plan.workers if worker.role == role] for role in WORKER_ROLES]
    return ", ".join(f"{len(role)} {role[0].role} x {format_count(role[0].gpus, 'GPU')}" for role in roles if role)


def build_plan_row(plan: Plan) -> tuple[object, ...]:
    """Return the cells for PLAN_TABLE_HEADER."""
    benchmark = plan.benchmark
    return (
        format_plan_title(plan),
        plan.nodes,
        format_topology(plan),
        benchmark.type,
        len(benchmark.points),
        len(plan.warnings),
    )


def format_plan(plan: Plan, *, verbose: bool) -> str:
    """Format a previewed plan. Without `verbose`, only the first command of each role is shown."""
    rows = [
        (
            step.name,
            _format_range(step.nodes),
            " + ".join(map(_format_range, step.uneven_gpus or [step.gpus])) or None,
            _get_program_name(step),
            _format_names(step.after),
        )
        for step in plan.all_steps
    ]
    parts = [
        "\n".join(f"{label:<10} {text}" for label, text in _iterate_fields(plan)),
        format_table(("STEP", "NODES", "GPUS", "PROGRAM", "AFTER"), rows),
    ]
    shown_roles = set()
    for step in plan.all_steps:
        if verbose or step.role not in shown_roles:
            shown_roles.add(step.role)
            env = [f"  {name}={shlex.quote(value)}" for name, value in step.all_env.items() if verbose]
            parts.append("\n".join([f"{step.name}:", *env, f"  {shlex.join(step.argv)}"]))
    if verbose:
        parts += [f"{name}:\n{text.rstrip()}" for name, text in plan.files.items()]
    if points := [point for point in plan.benchmark.points if point.concurrency]:
        cells = [
            (point.name, point.isl, point.osl, point.concurrency, point.load and point.load.requests, point.result_file)
            for point in points
        ]
        parts.append(format_table(("POINT", "ISL", "OSL", "CONCURRENCY", "REQUESTS", "RESULT"), cells))
    if plan.warnings:
        parts.append("\n".join(f"warning: {warning}" for warning in plan.warnings))
    return "\n\n".join(parts)


def _iterate_fields(plan: Plan) -> Iterator[tuple[str, str]]:
    yield "recipe", format_plan_title(plan)
    yield "job", f"{plan.name}{' (rehearsal)' if plan.rehearsal else ''}"
    yield "nodes", f"{plan.nodes} x {format_count(plan.gpus_per_node, f'{plan.gpu_type} GPU'.lstrip())}"
    if plan.model and plan.serving:
        yield "workers", f"{format_topology(plan)} ({plan.workers[0].engine})"
        yield "model", f"{plan.model.source}, served as {plan.serving.model_name}"
        yield "frontend", f"{plan.serving.frontend} at {plan.serving.url}"
    for image in plan.images.values():
        dynamo = f" with Dynamo {image.dynamo.value or image.dynamo.kind}" if image.dynamo else ""
        yield "image", image.reference + dynamo
    if plan.weight_prefetches:
        yield "prefetch", f"weights, on {format_count(len(plan.weight_prefetches), 'node')}"
    for directory in dict.fromkeys(cache.directory for cache in plan.compile_caches):
        yield "caches", f"compiled kernels in {directory}, kept between jobs"
    for component in plan.sbatch:
        yield ("sbatch", shlex.join(f"--{name}={value}" if value else f"--{name}" for name, value in component.items()))
    yield "benchmark", f"{plan.benchmark.type}, from node {plan.benchmark.node}"


def _format_range(numbers: tuple[int, ...]) -> str:
    if len(numbers) > 1 and numbers == tuple(range(numbers[0], numbers[-1] + 1)):
        return f"{numbers[0]}-{numbers[-1]}"
    return ",".join(map(str, numbers))


def _get_program_name(step: Step) -> str:
    argv = step.argv
    return argv[argv.index("python3") + 2] if "python3 -m " in " ".join(argv[:8]) and "python3" in argv else argv[0]


def _format_names(names: tuple[str, ...]) -> str | None:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 3 else ", ".join(names) or None


def format_estimate(estimate: Estimate) -> str:
    text = (
        f"{format_count(estimate.jobs, 'job')} in {format_count(estimate.allocations, 'allocation')},"
        f" with {format_count(estimate.bring_ups, 'bring-up')}:"
        f" {format_count(estimate.total_nodes, 'node')} in all, and at most {estimate.largest_nodes} for one."
    )
    if estimate.bring_ups > estimate.allocations:
        text += " A deployment whose caches cannot be emptied is restarted between jobs."
    if estimate.gpu_hours is None:
        return text
    return f"{text} About {estimate.gpu_hours:.3g} GPU-hours for the {estimate.estimated_jobs} with earlier runs."
