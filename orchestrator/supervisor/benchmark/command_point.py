"""Runs a point's command, and validates each result by its file and by the frontends' counters."""

import asyncio
import contextlib
import os
import shutil
import stat
import time
from collections.abc import Sequence
from pathlib import Path

from orchestrator import in_image
from orchestrator.model.attempt import PointProgress
from orchestrator.model.plan import CLIENTS_DIRECTORY, BenchmarkPoint, Step
from orchestrator.model.records import replace
from orchestrator.results.json_files import write_json
from orchestrator.results.parsers.base import CommandOutput, ParsedResult
from orchestrator.results.result_names import name_results
from orchestrator.results.score_check import validate_score
from orchestrator.results.validation import RunEvidence, ValidationResult, validate_run
from orchestrator.supervisor.benchmark import counter_checks
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.benchmark.invalid_files import set_aside_earlier_results, set_aside_results
from orchestrator.supervisor.benchmark.observers.base import MeasurementWindow, PointObserver
from orchestrator.supervisor.benchmark.point_deadline import enforce_deadline
from orchestrator.supervisor.benchmark.point_records import build_point_result, build_provenance, record_point_results
from orchestrator.supervisor.deployment.metrics_scraper import ServerCounters
lazy from orchestrator.results.parsers.registry import RESULT_PARSERS

_FileVersions = dict[Path, tuple[int, int]]


async def run_command_point(
    context: BenchmarkContext, point: BenchmarkPoint, step: Step, observer: PointObserver
) -> None:
    is_scoring = point.reader == "score"
    context.set_progress(PointProgress(point=point.name, stage="scoring" if is_scoring else "measuring"))
    if is_scoring:
        observer = PointObserver()
    if point.client:
        (context.log_directory / CLIENTS_DIRECTORY).mkdir(exist_ok=True)
        shutil.copy(Path(in_image.__file__).with_name(f"{point.client}.py"), context.log_directory / CLIENTS_DIRECTORY)
    set_aside_earlier_results(context, point)
    file_versions, before = await asyncio.gather(
        asyncio.to_thread(_list_file_versions, context.log_directory), context.read_counters()
    )
    await observer.on_window_start(point, 0)
    started_at = time.time()
    try:
        async with enforce_deadline(point, context.plan.policy), context.open_step(step) as process:
            exit_status = await process.wait()
        ended_at = time.time()
        await observer.on_window_end(point, 0)
        deltas, validation = await counter_checks.read_counter_deltas(context, before, started_at)
        parsed_results = await asyncio.to_thread(_parse_written_results, context, point, file_versions) or [
            ParsedResult()
        ]
        window = MeasurementWindow(point=point, started_at=started_at, ended_at=ended_at, metrics={})
        observations = [
            await observer.get_observation(
                replace(window, metrics=parsed.metrics, file=_get_main_file(context.log_directory, parsed))
            )
            for parsed in parsed_results
        ]
    except BaseException:
        # Results written before a deployment failure or a timeout must not be collected.
        set_aside_results(context, point, _parse_written_results(context, point, file_versions))
        raise

    if exit_status:
        validation += ValidationResult((f"the command exited with status {exit_status}; see {step.log}",))
    validation += _validate_counters(context, deltas, parsed_results)
    is_split = len(parsed_results) > 1
    # The counters cover the whole command, so they describe none of several results.
    counter_metrics = {} if is_split else _get_frontend_metrics(deltas) | counter_checks.compute_cache_metrics(deltas)
    names = name_results(point.name, parsed_results, context.log_directory)
    results = []
    for name, parsed, observation in zip(names, parsed_results, observations, strict=True):
        result = build_point_result(
            context,
            replace(point, name=name),
            validation
            + parsed.validation
            + observation.validation
            + validate_score(context.plan, point, parsed.metrics),
            isl=parsed.isl or point.isl,
            osl=parsed.osl or point.osl,
            concurrency=parsed.concurrency or point.concurrency,
            started_at=started_at,
            ended_at=ended_at,
            measured_s=0.0 if is_scoring else (ended_at - started_at) / len(parsed_results),
            metrics=counter_metrics | parsed.metrics | observation.metrics,
            file=_get_main_file(context.log_directory, parsed),
            parent=point.name if is_split else None,
        )
        if not (result.reasons or parsed.files or deltas.requests or is_scoring):
            reason = "the command wrote no result of a known form, and no frontend counted a request of it"
            result = replace(result, verdict="unverified", reasons=(reason,))
        results.append(result)
    invalid = [parsed for parsed, result in zip(parsed_results, results, strict=True) if result.reasons]
    new_names = set_aside_results(context, point, invalid)
    results = [replace(result, file=new_names.get(result.file or "", result.file)) for result in results]
    for result in results:
        # The verdict has its own file, since an external client's result files are never modified.
        provenance = build_provenance(context, replace(point, name=result.point))
        path = context.log_directory / "points" / f"{result.point}.json"
        write_json(path, {"result": result, "provenance": provenance})
    if not is_scoring:
        context.add_span("measuring", started_at, ended_at)
    record_point_results(context, *results)


def _get_main_file(log_directory: Path, parsed: ParsedResult) -> str | None:
    return str(parsed.files[0].relative_to(log_directory)) if parsed.files else None


def _list_file_versions(log_directory: Path) -> _FileVersions:
    file_versions = {}
    for directory, _, names in os.walk(log_directory):
        for path in (Path(directory, name) for name in names):
            with contextlib.suppress(OSError):
                status = path.stat()
                if stat.S_ISREG(status.st_mode):
                    file_versions[path] = (status.st_mtime_ns, status.st_size)
    return file_versions


def _parse_written_results(
    context: BenchmarkContext, point: BenchmarkPoint, before: _FileVersions
) -> list[ParsedResult]:
    written = sorted(
        path for path, version in _list_file_versions(context.log_directory).items() if before.get(path) != version
    )
    output = CommandOutput(
        point=point, policy=context.plan.policy, log_directory=context.log_directory, written_files=tuple(written)
    )
    parse_results = RESULT_PARSERS[point.reader]
    return sorted(parse_results(output), key=lambda each: (each.isl or 0, each.osl or 0, each.concurrency or 0))


def _get_frontend_metrics(deltas: ServerCounters) -> dict[str, float]:
    counts = {
        "frontend_requests": deltas.requests,
        "frontend_failed": deltas.failed,
        "frontend_output_tokens": deltas.output_tokens,
    }
    return {name: count for name, count in counts.items() if count is not None}


def _validate_counters(
    context: BenchmarkContext, deltas: ServerCounters, parsed_results: Sequence[ParsedResult]
) -> ValidationResult:
    """Validate the whole command. A failure that one of several results records counts only against that one."""
    if not deltas.requests:
        return ValidationResult()
    failed = int(deltas.failed or 0)
    recorded = sum(parsed.metrics.get("failed", 0) for parsed in parsed_results) if len(parsed_results) > 1 else 0
    evidence = RunEvidence(
        requests=int(deltas.requests),
        failed=max(0, failed - int(recorded)),
        errors=("counted by the frontend",),
        output_tokens=deltas.requests - failed if deltas.output_tokens is None else deltas.output_tokens,
    )
    validation = validate_run(evidence, max_failed_share=context.plan.policy.max_failed_share)
    return validation + counter_checks.validate_prefill(context, deltas, deltas.requests - failed)
