"""Parses AIPerf's summary, profile_export_aiperf.json by default, into sa-bench's keys."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.model.records import replace
from orchestrator.model.results import select_measured_metrics
from orchestrator.results.json_files import JsonDocument, get_list, get_nested, read_head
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
from orchestrator.results.validation import RunEvidence, ValidationResult, validate_run

_SUMMARY_NAME = "profile_export_aiperf.json"
_TOTALS = {
    "completed": "request_count",
    "failed": "error_request_count",
    "duration": "benchmark_duration",
    "total_input_tokens": "total_isl",
    "total_output_tokens": "total_osl",
    "server_input_tokens": "total_usage_prompt_tokens",
    "server_output_tokens": "total_usage_completion_tokens",
    "request_throughput": "request_throughput",
    "request_goodput": "goodput",
    "output_throughput": "output_token_throughput",
    "total_token_throughput": "total_token_throughput",
}
# aiperf's "inter-token latency" is a mean for each request, which sa-bench calls TPOT.
_LATENCIES = {
    "ttft": "time_to_first_token",
    "tpot": "inter_token_latency",
    "itl": "inter_chunk_latency",
    "e2el": "request_latency",
}
# aiperf counts tokens by tokenizing the text again, which can lose this many percent of them.
_RETOKENIZED_PERCENT = 25
_STATISTICS = {"mean": "avg", "median": "p50", "std": "std", "p90": "p90", "p99": "p99"}


def parse_results(output: CommandOutput) -> list[ParsedResult]:
    return require_results(exclude_warm_ups(output, find_results(output)), "aiperf summary")


def find_results(output: CommandOutput) -> list[ParsedResult]:
    summaries = [path for path in output.list_candidates(".json") if _is_summary(path, output)]
    # Each phase, the warm-up too, has a summary of its own beside that of the run.
    phases = [path for path in summaries if path.parent.parent.name == "phases"]
    return [
        replace(
            _parse_summary_file(path, output),
            files=(path, *(each for each in phases if each.parents[2] == path.parent)),
        )
        for path in summaries
        if path not in phases
    ]


def _is_summary(path: Path, output: CommandOutput) -> bool:
    """`--profile-export-prefix` gives the summary any name."""
    if path.name.endswith(_SUMMARY_NAME):
        return True
    parsed = output.parse_file(path)
    if parsed.error:
        return b'"aiperf_version"' in read_head(path)
    return any(
        "input_config" in document and ("request_count" in document or "error_request_count" in document)
        for document in parsed.documents
    )


def _parse_summary_file(path: Path, output: CommandOutput) -> ParsedResult:
    parsed = output.parse_file(path)
    if parsed.error or len(parsed.documents) != 1:
        error = parsed.error or "it is not one JSON object"
        return reject_file(path, error, concurrency=_parse_path_concurrency(path, output))
    summary = parsed.documents[0]
    values = {key: get_nested(summary, aiperf_key, "avg") for key, aiperf_key in _TOTALS.items()} | {
        f"{statistic}_{key}_ms": get_nested(summary, aiperf_key, aiperf_statistic)
        for key, aiperf_key in _LATENCIES.items()
        for statistic, aiperf_statistic in _STATISTICS.items()
    }
    phases = _list_measured_phases(summary)
    metrics = {"completed": 0.0, "failed": 0.0} | select_measured_metrics(values | _get_schedule(phases))
    cached = get_nested(summary, "total_usage_prompt_cache_read_tokens", "avg")
    if metrics.get("server_input_tokens") and isinstance(cached, int | float):
        metrics |= select_measured_metrics({"cached_share": cached / metrics["server_input_tokens"]})
    records_name = "profile_export.jsonl" if path.name == _SUMMARY_NAME else f"{path.stem}.jsonl"
    cut_short, span = _summarize_records(path.with_name(records_name))
    has_fixed_lengths = _has_fixed_lengths(summary)
    concurrencies = {to_positive_int(phase.get("concurrency")) for phase in phases}
    concurrency = next(iter(concurrencies), None) or _parse_path_concurrency(path, output)
    isl, osl = (_get_length_label(summary, name) for name in ("isl", "osl"))
    evidence = RunEvidence(
        requests=int(metrics["completed"] + metrics["failed"]),
        failed=int(metrics["failed"]),
        errors=tuple(
            f"{get_nested(each, 'count')} x {str(get_nested(each, 'error_details', 'message'))[:200]}"
            for each in get_list(summary, "error_summary")[:2]
        ),
        cut_short=cut_short if has_fixed_lengths else 0,
        output_tokens=metrics.get("output_throughput", 0),
        concurrency=None if metrics.keys() & {"request_rate", "fixed_schedule"} else concurrency,
        # Sessions of several turns pause between them, so fewer requests than sessions are in flight.
        peak_concurrency=to_positive_int(get_nested(summary, "effective_concurrency", "max")) if isl else None,
        held_back=count_held_back_replies(
            completed=metrics["completed"],
            output_tokens=metrics.get("total_output_tokens"),
            median_ttft_ms=values["median_ttft_ms"],
            median_tpot_ms=values["median_tpot_ms"],
        ),
    )
    validation = validate_run(evidence, max_failed_share=output.policy.max_failed_share) + _validate_export(
        summary, values
    )
    if len(concurrencies) > 1:
        validation += ValidationResult((f"{path.name} combines phases of different concurrencies",))
    isl = isl or parse_path_number("isl", output, path)
    osl = (osl or parse_path_number("osl", output, path)) if has_fixed_lengths else None
    validation += validate_mean_lengths(
        isl=isl,
        osl=None if evidence.cut_short else osl,
        completed=metrics["completed"],
        input_tokens=metrics.get("server_input_tokens") or metrics.get("total_input_tokens"),
        output_tokens=metrics.get("server_output_tokens") or metrics.get("total_output_tokens"),
    )
    return ParsedResult(
        validation=validation,
        metrics=metrics | span | ({"max_concurrency": concurrency} if concurrency else {}),
        isl=isl,
        osl=osl,
        concurrency=concurrency,
        model=_get_model(summary),
    )


def _validate_export(summary: JsonDocument, values: dict[str, Any]) -> ValidationResult:
    reasons = [
        f"aiperf's {key} is {value}"
        for key, value in values.items()
        if isinstance(value, float) and not math.isfinite(value)
    ][:3]
    if summary.get("was_cancelled"):
        reasons.append("aiperf was cancelled before it finished")
    if summary.get("is_complete") is False:
        reasons.append(f"aiperf marked the run incomplete: {summary.get('incomplete_reason', 'no reason given')}")
    return ValidationResult(tuple(reasons))


def _parse_path_concurrency(path: Path, output: CommandOutput) -> int | None:
    """srt-slurm's trace replay names a directory `<model>_trace_c64_<time>`."""
    return output.point.concurrency or parse_path_number("(?:conc(?:urrency)?|trace_c)", output, path)


def _list_measured_phases(summary: JsonDocument) -> list[JsonDocument]:
    """Releases before `phases` describe their one phase in `loadgen`."""
    config = summary.get("input_config")
    if isinstance(loadgen := get_nested(config, "loadgen"), dict):
        is_fixed = get_nested(config, "input", "fixed_schedule")
        return [loadgen | {"rate": loadgen.get("request_rate"), "type": is_fixed and "fixed_schedule"}]
    return [
        phase
        for phase in get_list(config, "phases")
        if isinstance(phase, dict)
        and phase.get("kind", phase.get("name")) != "warmup"
        and not phase.get("exclude_from_results")
    ]


def _get_schedule(phases: list[JsonDocument]) -> dict[str, Any]:
    phase = phases[0] if phases else {}
    is_fixed = phase.get("type") == "fixed_schedule"
    return {"request_rate": phase.get("rate"), "fixed_schedule": 1 if is_fixed else None}


def _get_length_label(summary: JsonDocument, name: str) -> int | None:
    """Return the mean `isl` or `osl` that was asked of one synthetic data set of single turns."""
    datasets = get_list(summary.get("input_config"), "datasets")
    if len(datasets) != 1 or get_nested(datasets[0], "type") != "synthetic":
        return None
    if (get_nested(datasets[0], "turns", "mean") or 1) != 1:
        return None
    return to_positive_int(get_nested(datasets[0], "prompts", name, "mean"))


def _get_model(summary: JsonDocument) -> str | None:
    config = summary.get("input_config")
    names = [get_nested(item, "name") for item in get_list(get_nested(config, "models"), "items")]
    return ", ".join(map(str, names or get_list(get_nested(config, "endpoint"), "model_names"))) or None


def _has_fixed_lengths(summary: JsonDocument) -> bool:
    """Without `ignore_eos`, a model may stop early."""
    return any("ignore_eos" in str(get_nested(summary, "input_config", key)) for key in ("endpoint", "input"))


def _summarize_records(path: Path) -> tuple[int, dict[str, float]]:
    """Return how many measured outputs were cut short, and when the measured traffic began and ended."""
    short_count, start, end = 0, math.inf, -math.inf
    for record in _iterate_measured_records(path):
        short_count += _is_short(record)
        start = min(start, get_nested(record, "metadata", "request_start_ns") or math.inf)
        end = max(end, get_nested(record, "metadata", "request_end_ns") or -math.inf)
    span = {"benchmark_start_time_unix": start / 1e9, "benchmark_end_time_unix": end / 1e9}
    return short_count, select_measured_metrics(span)


def _iterate_measured_records(path: Path) -> Iterator[Any]:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(msgspec.DecodeError):
                record = msgspec.json.decode(line)
                if get_nested(record, "metadata", "benchmark_phase") != "warmup":
                    yield record


def _is_short(record: Any) -> bool:
    length, percent, counted = (
        get_nested(record, "metrics", name, "value")
        for name in ("output_sequence_length", "osl_mismatch_diff_pct", "usage_completion_tokens")
    )
    if not length or percent is None:
        return False
    requested = round(length / (1 + percent / 100))
    return bool(percent < -_RETOKENIZED_PERCENT if counted is None else counted < requested)
