"""Runs a point with the built-in load generator. Its validation overlaps the next point's traffic."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from orchestrator.engines.simulation import uses_simulated_engine
from orchestrator.loadgen.analysis.pass_summary import PassSummary
from orchestrator.model.load import LoadSpec
from orchestrator.model.plan import BenchmarkPoint
from orchestrator.model.records import replace
from orchestrator.model.results import PointResult
from orchestrator.results.repeats import aggregate_repeats, expand_repeats
from orchestrator.results.result_file import build_result_fields, finalize_result_file, get_invalid_name
from orchestrator.results.validation import ValidationResult
from orchestrator.supervisor.benchmark import counter_checks
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.benchmark.load_generator_client import LoadGeneratorClient
from orchestrator.supervisor.benchmark.observers.base import MeasurementWindow, PointObserver
from orchestrator.supervisor.benchmark.point_deadline import enforce_deadline
from orchestrator.supervisor.benchmark.point_records import (
    build_point_result,
    build_provenance,
    count_gpus,
    get_simulation_flags,
    record_point_results,
)
from orchestrator.supervisor.deployment.metrics_scraper import ServerCounters

PARTIAL_SUFFIX = ".partial"
"""The suffix of a result file that is not validated yet."""


@dataclass(frozen=True, kw_only=True)
class MeasuredRepeat:
    warm_up_started_at: float
    started_at: float
    ended_at: float
    partial_path: Path
    wait_for_summary: Callable[[], Awaitable[PassSummary]]
    counter_deltas: ServerCounters
    disturbances: ValidationResult


async def measure_repeats(
    context: BenchmarkContext,
    generator: LoadGeneratorClient,
    observer: PointObserver,
    point: BenchmarkPoint,
    load: LoadSpec,
) -> list[MeasuredRepeat]:
    repeats = []
    for index, repeat_load in enumerate(expand_repeats(load, context.plan.policy.repeats)):
        partial_path = context.log_directory / f".{point.name}.{index}{PARTIAL_SUFFIX}"
        requested_at = time.time()
        async with enforce_deadline(point, context.plan.policy):
            warm_up_started_at = await generator.warm_up(point.name, repeat_load)
            before, _ = await asyncio.gather(context.read_counters(), observer.on_window_start(point, index))
            window, wait_for_summary = await generator.measure_load(point.name, repeat_load, partial_path)
        context.add_span("warm-up", warm_up_started_at, window.started_at)
        context.add_span("measuring", window.started_at, window.ended_at)
        (deltas, disturbances), _ = await asyncio.gather(
            counter_checks.read_counter_deltas(context, before, requested_at), observer.on_window_end(point, index)
        )
        repeats.append(
            MeasuredRepeat(
                warm_up_started_at=warm_up_started_at,
                started_at=window.started_at,
                ended_at=window.ended_at,
                partial_path=partial_path,
                wait_for_summary=wait_for_summary,
                counter_deltas=deltas,
                disturbances=disturbances,
            )
        )
    return repeats


async def finalize_point(
    context: BenchmarkContext,
    observer: PointObserver,
    point: BenchmarkPoint,
    load: LoadSpec,
    repeats: list[MeasuredRepeat],
) -> PointResult:
    """Validate the point, write its result file and record it."""
    runs, validation = [], ValidationResult()
    for index, repeat in enumerate(repeats):
        summary = counter_checks.add_cache_metrics(context, repeat.counter_deltas, await repeat.wait_for_summary())
        if uses_simulated_engine(context.plan):
            # A sped-up mocker generates a whole reply between two reads, and its latencies are not meaningful.
            summary = replace(summary, evidence=replace(summary.evidence, held_back=0, late_starts=0))
        observation = await observer.get_observation(
            MeasurementWindow(
                point=point,
                repeat=index,
                started_at=repeat.started_at,
                ended_at=repeat.ended_at,
                metrics=summary.metrics,
                file=point.result_file,
            )
        )
        runs.append(summary.metrics | observation.metrics)
        validation += repeat.disturbances + summary.validate_pass(context.plan.policy.max_failed_share)
        validation += (
            counter_checks.validate_prefill(
                context, repeat.counter_deltas, summary.metrics["completed"] + summary.discarded_count
            )
            + observation.validation
        )

    name = point.result_file or f"points/{point.name}.json"
    means, intervals = aggregate_repeats(runs)
    result = build_point_result(
        context,
        point,
        validation,
        started_at=repeats[0].warm_up_started_at,
        ended_at=repeats[-1].ended_at,
        warmup_s=sum(repeat.started_at - repeat.warm_up_started_at for repeat in repeats),
        measured_s=sum(repeat.ended_at - repeat.started_at for repeat in repeats),
        metrics=means | {f"ci95_{metric}": width for metric, width in intervals.items()},
        file=get_invalid_name(name) if validation.reasons else name,
    )
    assert context.plan.serving
    fields = build_result_fields(
        load, context.plan.serving.model_name, runs, ValidationResult(result.reasons, result.notes)
    )
    fields |= count_gpus(context) | get_simulation_flags(context.plan)
    fields["provenance"] = build_provenance(context, point)
    finalize_result_file(repeats[-1].partial_path, fields, context.log_directory / str(result.file))
    record_point_results(context, result)
    return result
