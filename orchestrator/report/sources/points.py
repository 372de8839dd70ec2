"""Turns result files into points, and checks recorded points against their files."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.model.plan import BenchmarkPoint
from orchestrator.model.policy import JobPolicy
from orchestrator.model.records import replace
from orchestrator.model.results import PointResult, select_measured_metrics
from orchestrator.report.sources.directories import find_result_directories, parse_timestamp
from orchestrator.results.json_files import JsonDocument, get_list, parse_file, read_json
from orchestrator.results.parsers import custom
from orchestrator.results.parsers.base import CommandOutput, ParsedResult, describe_damage
from orchestrator.results.result_names import name_results

# Release 0.1.0 recorded a command's results as one point, with this note.
_MERGED_NOTE = "the metrics are those of the fastest of"
# Failed requests were validated under the job's own policy when the point was recorded.
_RECORDED_POLICY = JobPolicy(max_failed_share=1)
_REQUIRED_METRICS = frozenset({"completed", "total_output_tokens", "output_throughput", "median_tpot_ms"})


class VerdictFile(msgspec.Struct):
    """The file that the supervisor writes in `points/` for each result of a command."""

    result: PointResult
    provenance: dict[str, Any]


def create_command_output(log_directory: Path, files: Iterable[Path], policy: JobPolicy) -> CommandOutput:
    return CommandOutput(
        point=BenchmarkPoint(name=""), policy=policy, log_directory=log_directory, written_files=tuple(files)
    )


def get_provenance(document: JsonDocument) -> dict[str, Any]:
    provenance = document.get("provenance")
    return provenance if isinstance(provenance, dict) else {}


def create_point(name: str, parsed: ParsedResult, file: str) -> PointResult:
    """Convert a parsed result to a point. A verdict stored in the file takes precedence over the parser's."""
    document, validation = parsed.document, parsed.validation
    reasons, notes = validation.reasons, validation.notes
    if document.get("verdict") in ("valid", "invalid"):
        reasons, notes = (tuple(map(str, get_list(document, key))) for key in ("reasons", "notes"))
    intervals = document.get("confidence_95")
    margins = select_measured_metrics(intervals) if isinstance(intervals, dict) else {}
    return PointResult(
        point=name,
        verdict="invalid" if reasons or document.get("verdict") == "invalid" else "valid",
        reasons=reasons,
        notes=notes,
        isl=parsed.isl,
        osl=parsed.osl,
        concurrency=parsed.concurrency,
        ended_at=parsed.metrics.get("benchmark_end_time_unix") or parse_timestamp(document.get("date")),
        metrics=parsed.metrics | {f"ci95_{key}": margin for key, margin in margins.items()},
        file=file,
        rehearsal=document.get("rehearsal") is True,
        mocker=document.get("mocker") is True,
    )


def invalidate_point[T: PointResult](point: T, reason: str) -> T:
    return replace(point, verdict="invalid", reasons=(*point.reasons, reason))


def is_merged(point: PointResult) -> bool:
    return any(note.startswith(_MERGED_NOTE) for note in point.notes)


def read_point_provenance(point: PointResult, logs: Path) -> dict[str, Any]:
    """Return the job's provenance from the point's result file, or else from its verdict file. Both may lack it."""
    documents = parse_file(logs / point.file).documents if point.file else ()
    if documents and "job" in (provenance := get_provenance(documents[0])):
        return provenance
    verdict = read_json(logs / f"points/{point.point}.json", VerdictFile)
    return verdict.provenance if verdict else {}


def reload_point(point: PointResult, logs: Path) -> list[PointResult]:
    """Return a recorded point updated from its file under `logs`.

    A file that is missing or damaged makes the point invalid. A merged point gives one for each result.
    """
    if point.file is None or point.verdict != "valid":
        return [point]
    # pathlib would take a quarter of the time of parsing a small file.
    parsed_file = parse_file(os.path.join(logs, point.file), is_shallow=True)
    if parsed_file.error:
        return [invalidate_point(point, describe_damage(logs / point.file, parsed_file.error))]
    if is_merged(point):
        return _expand_merged_point(point, logs)
    if metrics := _select_unchanged_metrics(point, parsed_file.documents):
        return [point if len(metrics) == len(point.metrics) else replace(point, metrics=metrics)]
    path = logs / point.file
    parsed_results = custom.parse_results(create_command_output(logs, (path,), _RECORDED_POLICY))
    if "output_throughput" not in point.metrics or len(parsed_results) > 1:
        return [point]
    if not parsed_results:
        return [invalidate_point(point, describe_damage(path, "it holds no result"))]
    current = create_point(point.point, parsed_results[0], point.file)
    reloaded = replace(
        point,
        verdict=current.verdict,
        reasons=current.reasons,
        isl=point.isl or current.isl,
        osl=point.osl or current.osl,
        concurrency=point.concurrency or current.concurrency,
        metrics=point.metrics | current.metrics,
    )
    return [reloaded]


def _select_unchanged_metrics(point: PointResult, documents: Sequence[JsonDocument]) -> dict[str, float] | None:
    """Return all metrics of a result of the load generator, or None if it disagrees with the recorded `point`.

    An unchanged result needs no parser, since it was validated when it was recorded.
    """
    document = documents[0] if len(documents) == 1 else {}
    if "job" not in get_provenance(document) or document.get("verdict") != "valid" or document.get("reasons"):
        return None
    stored = select_measured_metrics(document)
    metrics = point.metrics | stored
    return metrics if stored.keys() >= _REQUIRED_METRICS and point.metrics.items() <= metrics.items() else None


def _expand_merged_point(point: PointResult, logs: Path) -> list[PointResult]:
    files = find_result_directories(logs, detect_jobs=False)[0].files
    parsed_results = custom.parse_results(create_command_output(logs, files, _RECORDED_POLICY))
    parsed_results = [parsed for parsed in parsed_results if not parsed.evaluation]
    gpus = {key: value for key, value in point.metrics.items() if key.endswith("gpus")}
    expanded = []
    for name, parsed in zip(name_results(point.point, parsed_results, logs), parsed_results, strict=True):
        result = create_point(name, parsed, str(parsed.files[0].relative_to(logs)))
        expanded.append(
            replace(
                result,
                metrics=result.metrics | gpus,
                ended_at=point.ended_at,
                rehearsal=point.rehearsal,
                mocker=point.mocker,
                parent=point.point,
            )
        )
    if scores := _select_scores(point):
        expanded.append(_create_score_point(point, scores))
    return expanded or [point]


def separate_results(point: PointResult) -> list[PointResult]:
    """Split a point that release 0.1.0 merged from several results, as far as is possible without its files."""
    if is_merged(point) and point.verdict == "valid":
        reason = "it shows only the fastest of its command's results; give the job's directory to read all"
        return [replace(point, verdict="unverified", reasons=(reason,))]
    if "output_throughput" not in point.metrics or "score" not in point.metrics:
        return [point]
    scores = _select_scores(point)
    other_metrics = {key: value for key, value in point.metrics.items() if key not in scores}
    return [replace(point, metrics=other_metrics), _create_score_point(point, scores)]


def _select_scores(point: PointResult) -> dict[str, float]:
    return {key: value for key, value in point.metrics.items() if key == "score" or key.startswith("score_")}


def _create_score_point(point: PointResult, scores: dict[str, float]) -> PointResult:
    unlabelled = replace(point, isl=None, osl=None, concurrency=None, file=None, notes=())
    return replace(unlabelled, point=f"{point.point}-score", parent=point.point, metrics=scores)
