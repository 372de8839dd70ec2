"""Parses result files in sa-bench's format, which vLLM's, SGLang's and InferenceX's clients also write."""

import math
import re
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.model.records import replace
from orchestrator.model.results import select_measured_metrics
from orchestrator.results.json_files import JsonDocument, get_list, is_truncated, read_head
from orchestrator.results.label_checks import count_held_back_replies, validate_mean_lengths
from orchestrator.results.parsers.base import (
    CommandOutput,
    ParsedResult,
    exclude_warm_ups,
    parse_path_number,
    reject_file,
    require_results,
    to_positive_int,
)
from orchestrator.results.validation import RunEvidence, ValidationResult, summarize_errors, validate_run

_SGLANG_KEYS = {"total_throughput": "total_token_throughput", "concurrency": "mean_concurrency"}
# These are settings, for which clients write `Infinity` to mean "unlimited".
_UNLIMITED_SETTING = re.compile(r"request_rate|burstiness|max_concurrency|.*(?:timeout|limit).*")
_RESULT_NAME = re.compile(r"result|conc|qps", re.IGNORECASE)
_RESULT_KEY = re.compile(
    rb'"(?:num_prompts|max_concurrency|total_(?:in|out)put_tokens|output_throughput|tokenizer_id)"'
)
_OBJECT_START = re.compile(rb'\s*(?:\Z|\{\s*(?:"|\Z))')


class _RequestCounts(msgspec.Struct):
    completed: float
    total_output_tokens: float
    num_prompts: float | None = None
    failed: float | None = None
    errors: list[Any] | None = None
    input_lens: list[float] | None = None
    output_lens: list[float] | None = None


def parse_results(output: CommandOutput) -> list[ParsedResult]:
    return require_results(exclude_warm_ups(output, find_results(output)), "result file")


def find_results(output: CommandOutput) -> list[ParsedResult]:
    paths = [
        path
        for path in output.list_candidates(".json", ".jsonl")
        if not path.name.endswith(".pytorch.json") and (path.suffix.lower() == ".json" or _has_result_line(path))
    ]
    results = [
        parse_document(document, path, output)
        for path in paths
        for document in output.parse_file(path).documents
        if "completed" in document and "total_output_tokens" in document
    ]
    result_files = {result.files[0] for result in results}
    result_directories = {path.parent for path in result_files}
    for path in paths:
        error = output.parse_file(path).error
        if error and (path in result_files or _resembles_result(path, result_directories)):
            results.append(reject_file(path, error, **_parse_path_labels(path, output)))
        elif path.name.startswith("results_concurrency_") and path not in result_files:
            error = "it does not say how many requests completed"
            results.append(reject_file(path, error, **_parse_path_labels(path, output)))
    return results


def parse_document(document: JsonDocument, path: Path, output: CommandOutput) -> ParsedResult:
    labels = _parse_labels(document, path, output)
    try:
        counts = msgspec.convert(document, _RequestCounts, strict=False)
    except msgspec.ValidationError as error:
        return reject_file(path, str(error), **labels)
    if "total_throughput" in document or "mean_e2e_latency_ms" in document:
        document = {_SGLANG_KEYS.get(key, key.replace("e2e_latency", "e2el")): value for key, value in document.items()}
    metrics = select_measured_metrics(document)
    non_finite = [
        f"{key} is {value}"
        for key, value in (document | msgspec.structs.asdict(counts)).items()
        if type(value) is float and not math.isfinite(value) and not _UNLIMITED_SETTING.fullmatch(key)
    ]
    # Only `slurmserve bench` writes reasons.
    validation = ValidationResult(tuple(map(str, get_list(document, "reasons"))))
    if non_finite:
        validation += ValidationResult((f"{path.name} has figures that are not finite: {', '.join(non_finite[:3])}",))
    numbers = (counts.completed, counts.total_output_tokens, counts.num_prompts or 0, counts.failed or 0)
    if math.isfinite(sum(numbers) + sum(counts.input_lens or ())):
        evidence = _collect_evidence(counts, labels["osl"], metrics.get("random_range_ratio"))
        metrics["failed"] = evidence.failed
        if "verdict" not in document:
            evidence = _add_load_evidence(evidence, labels["concurrency"], document, metrics)
            validation += _validate_lengths(labels, evidence, metrics)
        validation = validate_run(evidence, max_failed_share=output.policy.max_failed_share) + validation
        if "max_concurrency" in document and not (labels["concurrency"] or "request_rate" in metrics):
            # With neither limit, the client sends all requests at once.
            labels["concurrency"] = evidence.requests or None
    elif not non_finite:
        return reject_file(path, "its input_lens are not finite", **labels)
    return ParsedResult(validation=validation, metrics=metrics, files=(path,), document=document, **labels)


def _add_load_evidence(
    evidence: RunEvidence, concurrency: int | None, document: JsonDocument, metrics: dict[str, float]
) -> RunEvidence:
    return replace(
        evidence,
        concurrency=None if "request_rate" in metrics else concurrency,
        peak_concurrency=to_positive_int(metrics.get("max_concurrent_requests")),
        held_back=count_held_back_replies(
            completed=evidence.requests - evidence.failed,
            output_tokens=evidence.output_tokens,
            median_ttft_ms=document.get("median_ttft_ms"),
            median_tpot_ms=document.get("median_tpot_ms"),
        ),
    )


def _validate_lengths(labels: dict[str, Any], evidence: RunEvidence, metrics: dict[str, float]) -> ValidationResult:
    return validate_mean_lengths(
        isl=labels["isl"],
        # Outputs that are known to be cut short count against `max_failed_share` instead.
        osl=None if evidence.cut_short else labels["osl"],
        completed=evidence.requests - evidence.failed,
        input_tokens=metrics.get("total_input_tokens"),
        output_tokens=evidence.output_tokens,
        min_share=metrics.get("random_range_ratio"),
    )


def _collect_evidence(counts: _RequestCounts, osl: int | None, range_ratio: float | None) -> RunEvidence:
    errors = [str(error).strip().rpartition("\n")[2][:200] for error in counts.errors or () if error]
    unanswered = (counts.num_prompts or len(counts.output_lens or ())) - counts.completed
    failed = int(max(unanswered, counts.failed or 0, len(errors)))
    min_output_len = int(_estimate_min_output_share(counts, range_ratio) * (osl or 0))
    return RunEvidence(
        requests=int(counts.completed) + failed,
        failed=failed,
        errors=summarize_errors(errors),
        cut_short=max(0, sum(length < min_output_len for length in counts.output_lens or ()) - failed),
        output_tokens=counts.total_output_tokens,
    )


def _estimate_min_output_share(counts: _RequestCounts, range_ratio: float | None) -> float:
    """Return the lowest fraction of OSL that a request can have asked for.

    sa-bench counts an interrupted stream as a success, and does not record the requested length. One range
    ratio applies to inputs and outputs, so the input lengths give an estimate of it. The margin is wider for
    few inputs, whose estimate is poor.
    """
    if range_ratio == 1:
        return 1
    lengths = counts.input_lens or []
    if not lengths or max(lengths) <= 0:
        return 0
    return (0.9 if len(lengths) >= 100 else 0.5) * min(lengths) / max(lengths)


def _parse_path_labels(path: Path, output: CommandOutput) -> dict[str, Any]:
    return {
        "isl": output.point.isl or parse_path_number("isl", output, path),
        "osl": output.point.osl or parse_path_number("osl", output, path),
        "concurrency": output.point.concurrency or parse_path_number("conc(?:urrency)?", output, path),
    }


def _parse_labels(document: JsonDocument, path: Path, output: CommandOutput) -> dict[str, Any]:
    """Return ISL, OSL, concurrency and model. Values in `document` take precedence over those in `path`."""
    # SGLang records its default random lengths for the other data sets too.
    is_random = str(document.get("dataset_name", "random")).startswith("random")
    stated = {
        "isl": document.get("isl") or (is_random and document.get("random_input_len")),
        "osl": document.get("osl") or (is_random and document.get("random_output_len")),
        "concurrency": document.get("max_concurrency"),
    }
    model = document.get("model_id")
    return {
        name: to_positive_int(stated[name]) or from_path for name, from_path in _parse_path_labels(path, output).items()
    } | {"model": model if isinstance(model, str) else None}


def _has_result_line(path: Path) -> bool:
    """Tell results from traces and per-request records, which are JSON lines too, without parsing them."""
    first_line = read_head(path).partition(b"\n")[0]
    return b'"completed"' in first_line and b'"total_output_tokens"' in first_line


def _resembles_result(path: Path, result_directories: set[Path]) -> bool:
    """Whether a file that cannot be parsed was a result, and not a template or another program's state."""
    head = read_head(path)
    is_cut_object = _OBJECT_START.match(head) and is_truncated(path)
    return bool(
        _RESULT_NAME.search(path.name)
        or _RESULT_KEY.search(head)
        or (is_cut_object and (path.parent in result_directories or b'"completed"' in head))
    )
