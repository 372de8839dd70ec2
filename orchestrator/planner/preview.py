"""A plan for display: bound to example nodes, with its secrets masked."""

import re
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

from msgspec import structs

from orchestrator.engines.ports import DEFAULT_PUBLIC_PORT
from orchestrator.model.placeholders import PlaceholderValues
from orchestrator.model.plan import BenchmarkPoint, Plan, Step
from orchestrator.model.records import replace
from orchestrator.model.secret_names import classify_name
from orchestrator.model.secrets import MASK, SecretRedactor
from orchestrator.planner.binding import bind_placeholders, map_strings

_PLAIN_WORD = re.compile(r"[\w./-]*")
_FIRST_PORT = 20000
_LAST_PORT = 32767


def build_preview(plan: Plan, env: Mapping[str, str]) -> Plan:
    """`env` is the submitter's, whose secrets may have reached the plan through `$VAR`."""
    nodes = range(1, plan.nodes + 1)
    # If the range allows it, port numbers are unique across nodes, so a reader can match clients to servers.
    has_distinct_ports = _FIRST_PORT + sum(plan.port_counts) <= _LAST_PORT
    offsets = accumulate(plan.port_counts, initial=0) if has_distinct_ports else [0] * plan.nodes
    binding = PlaceholderValues(
        hosts=tuple(f"n{node:02}" for node in nodes),
        ips=tuple(f"10.0.{node // 256}.{node % 256}" for node in nodes),
        first_ports=tuple(_FIRST_PORT + offset for offset in offsets),
        public_port=DEFAULT_PUBLIC_PORT,
        logs="<logs>",
        model=plan.model.source.removeprefix("hf:") if plan.model else "",
        extra_models=tuple(model.source.removeprefix("hf:") for model in plan.extra_models),
        scratch="<scratch>",
        slurm_job_id="1000",
    )
    return _redact_plan(bind_placeholders(plan, binding), env)


def _redact_plan(plan: Plan, env: Mapping[str, str]) -> Plan:
    steps = plan.all_steps
    # Workers repeat each other, so each variable and each pair of arguments is searched once.
    variables = {item for step in steps for item in step.all_env.items()}
    pairs = {pair for step in steps for pair in pairwise(("", *step.argv))}
    redactor = SecretRedactor(
        env,
        plan.benchmark.params,
        [{name: value} for name, value in variables if classify_name(name) != "setting"],
        [pair for pair in pairs if pair[0][:2] == "--" and classify_name(pair[0]) != "setting"],
        dict(enumerate(text for _, text in variables | pairs if not _PLAIN_WORD.fullmatch(text))),
    )
    if not redactor.secrets:
        return plan

    def mask_env(step_env: dict[str, str]) -> dict[str, str]:
        return {name: MASK if redactor.is_secret_field(name, value) else value for name, value in step_env.items()}

    def mask_step(step: Step) -> Step:
        argv = redactor.mask_arguments(step.argv)
        return replace(step, env=mask_env(step.env), inherited_env=mask_env(step.inherited_env), argv=argv)

    points = tuple(replace(point, step=point.step and mask_step(point.step)) for point in plan.benchmark.points)
    plan = replace(plan, steps=tuple(map(mask_step, plan.steps)), benchmark=replace(plan.benchmark, points=points))
    return map_strings(plan, redactor)


def describe_plan(plan: Plan) -> dict[str, Any]:
    """Return the object of `plan --json` for a previewed plan."""
    return {
        "recipe": plan.recipe,
        "variant": plan.variant,
        "name": plan.name,
        "nodes": plan.nodes,
        "gpus_per_node": plan.gpus_per_node,
        "sbatch": plan.sbatch,
        "model": plan.model,
        "images": plan.images,
        "processes": [_describe_step(step) for step in plan.all_steps],
        "workers": plan.workers,
        "serving": plan.serving,
        "benchmark": {"type": plan.benchmark.type, "node": plan.benchmark.node},
        "points": [_describe_point(point) for point in plan.benchmark.points if point.concurrency is not None],
        "files": plan.files,
        "policy": plan.policy,
        "rehearsal": plan.rehearsal,
        "labels": plan.labels,
        "warnings": plan.warnings,
    }


def _describe_step(step: Step) -> dict[str, Any]:
    return {"role": step.role, "worker": step.worker, "node": step.nodes[0]} | structs.asdict(step)


def _describe_point(point: BenchmarkPoint) -> dict[str, Any]:
    fields = {"isl": point.isl, "osl": point.osl, "concurrency": point.concurrency, "name": point.name}
    load = point.load
    counts = {"num_prompts": load.requests, "warmup_prompts": load.warmup_requests} if load else {}
    return {**fields, **counts, "result_file": point.result_file}
