"""Records a validated point: its provenance, its entry in the attempt's status, and benchmark-rollup.json."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from orchestrator import __version__
from orchestrator.engines.simulation import uses_simulated_engine
from orchestrator.model.codec import FORMAT
from orchestrator.model.masking import mask_to_builtins
from orchestrator.model.plan import BenchmarkPoint, Plan
from orchestrator.model.results import PointResult
from orchestrator.model.secrets import SecretRedactor
from orchestrator.results.json_files import parse_file, write_json
from orchestrator.results.validation import ValidationResult
from orchestrator.supervisor.benchmark.context import BenchmarkContext

# srt-slurm's name for each metric of a run.
_ROLLUP_KEYS = {
    "throughput_toks": "output_throughput",
    "request_throughput": "request_throughput",
    **{
        f"{name}_{statistic}_ms": f"{statistic}_{name}_ms"
        for name in ("ttft", "tpot", "itl")
        for statistic in ("mean", "p99")
    },
    "e2el_mean_ms": "mean_e2el_ms",
    "completed_requests": "completed",
    "total_input_tokens": "total_input_tokens",
    "total_output_tokens": "total_output_tokens",
}


def _build_redactor(context: BenchmarkContext) -> SecretRedactor:
    return SecretRedactor(
        os.environ,
        context.plan.benchmark.params.get("env", {}),
        *((step.all_env, step.argv) for step in context.plan.all_steps),
    )


def get_simulation_flags(plan: Plan) -> dict[str, Any]:
    """Return the fields that mark every kind of result as simulated or real."""
    return {"rehearsal": plan.rehearsal, "mocker": uses_simulated_engine(plan)}


def build_provenance(context: BenchmarkContext, point: BenchmarkPoint) -> msgspec.Raw:
    spec, plan = context.spec, context.plan
    facts = {
        "format": FORMAT,
        "slurmserve": __version__,
        "job": spec.job,
        "attempt": spec.attempt,
        "name": plan.name,
        "point": point.name,
        "nodes": context.hosts,
        "gpu_type": plan.gpu_type,
        "images": {
            key: {"reference": plan.images[key].reference, "digest": image.digest, "versions": image.versions}
            for key, image in spec.prepared.images.items()
            if key in plan.images
        },
        "model": plan.model and plan.model.source,
        "served_model": plan.serving and plan.serving.model_name,
        "model_revision": spec.prepared.model_revision,
        "extra_models": [{"source": model.source, "revision": model.revision} for model in spec.prepared.extra_models],
        "load": point.load,
        "reused_deployment": context.is_reused,
        "compile_caches": context.compile_caches,
        **get_simulation_flags(plan),
        "waivers": plan.policy.waive,
        "max_failed_share": plan.policy.max_failed_share,
        "labels": plan.labels,
        **spec.provenance,
    }
    return msgspec.Raw(msgspec.json.encode(mask_to_builtins(facts, _build_redactor(context))))


def count_gpus(context: BenchmarkContext) -> dict[str, Any]:
    workers = context.plan.workers
    return {"gpus": sum(worker.gpus for worker in workers)} | {
        f"{role}_gpus": count
        for role in ("prefill", "decode")
        if (count := sum(worker.gpus for worker in workers if worker.role == role))
    }


def build_point_result(
    context: BenchmarkContext, point: BenchmarkPoint, validation: ValidationResult, **measured: Any
) -> PointResult:
    """Return the point's result with secrets redacted. `measured` holds additional PointResult fields."""
    redact = _build_redactor(context)
    fields: dict[str, Any] = {
        "verdict": "invalid" if validation.reasons else "valid",
        "isl": point.isl,
        "osl": point.osl,
        "concurrency": point.concurrency,
        **measured,
        "metrics": measured.get("metrics", {}) | count_gpus(context),
    }
    return PointResult(
        point=point.name,
        reasons=tuple(map(redact, validation.reasons)),
        notes=tuple(map(redact, validation.notes)),
        required=point.required,
        **get_simulation_flags(context.plan),
        **fields,
    )


def _is_foreign_rollup(path: Path) -> bool:
    """Whether a custom command wrote this rollup. Only slurmserve's have the key `rehearsal`."""
    return path.exists() and not any("rehearsal" in document for document in parse_file(path).documents)


def record_point_results(context: BenchmarkContext, *results: PointResult) -> None:
    """Record the results of one planned point together, so that a retry sees all of them or none."""
    context.record_results(*results)
    measured = [
        each for each in context.get_final_results() if each.verdict == "valid" and "output_throughput" in each.metrics
    ]
    path = context.log_directory / "benchmark-rollup.json"
    if not measured or not context.plan.serving or _is_foreign_rollup(path):
        return
    rollup = {
        "benchmark_type": context.plan.benchmark.type,
        "timestamp": datetime.now(UTC),
        **get_simulation_flags(context.plan),
        "config": {"model": context.plan.serving.model_name, "isl": measured[0].isl, "osl": measured[0].osl},
        "runs": [
            {"concurrency": each.concurrency} | {key: each.metrics.get(metric) for key, metric in _ROLLUP_KEYS.items()}
            for each in measured
        ],
    }
    write_json(path, rollup)
