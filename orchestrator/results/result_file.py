"""Writes a point's result file with sa-bench's keys. Only a valid result gets the name that scripts collect."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.model.load import LoadSpec
from orchestrator.results.repeats import aggregate_repeats
from orchestrator.results.validation import ValidationResult

# Null unless they were measured.
_LATENCY_KEYS = [
    f"{statistic}_{latency}_ms"
    for latency in ("ttft", "tpot", "itl", "e2el")
    for statistic in ("mean", "median", "std", "p90", "p99")
]


def build_result_fields(
    load: LoadSpec, model: str, runs: Sequence[Mapping[str, float]], validation: ValidationResult
) -> dict[str, Any]:
    """Return all fields except the per-request lists. `runs` holds the metrics of each repeat.

    Collectors convert every key that ends in `ms` or contains `tpot`, so only metrics may have such names.
    """
    means, intervals = aggregate_repeats(runs)
    return {
        "date": datetime.now().strftime("%Y%m%d-%H%M%S"),
        "benchmark_start_time": _format_time(means["benchmark_start_time_unix"]),
        "benchmark_finish_time": _format_time(means["benchmark_end_time_unix"]),
        "backend": "dynamo",
        "model_id": model,
        "tokenizer_id": load.tokenizer,
        "best_of": 1,
        "request_rate": load.rate or "inf",
        "burstiness": 1.0,
        "max_concurrency": load.concurrency,
        "reuse_http_connections": load.reuse_connections,
        "request_goodput": None,
        "cached_share": None,
        "server_input_tokens": None,
        **dict.fromkeys(_LATENCY_KEYS),
        **means,
        **({"confidence_95": intervals, "repeats": runs} if intervals else {}),
        "workload": load.workload,
        "isl": load.isl or None,
        "osl": load.osl or None,
        "seed": load.seed,
        "verdict": "invalid" if validation.reasons else "valid",
        "reasons": validation.reasons,
        "notes": validation.notes,
    }


def _format_time(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time).astimezone().isoformat(timespec="seconds")


def get_invalid_name(name: str) -> str:
    """Return the relative path for an invalid result called `name`. Its directory and file name both differ."""
    return f"invalid/invalid_{name.replace('/', '_')}"


def move_to_invalid(log_directory: Path, name: str) -> str:
    """Move the file `name` to `invalid/`, and return its new name. Both are relative to `log_directory`."""
    target = get_invalid_name(name)
    # `a/b.json` and `a_b.json` map to the same name.
    while (log_directory / target).exists():
        target = target.replace("invalid_", "invalid__", 1)
    (log_directory / target).parent.mkdir(exist_ok=True)
    (log_directory / name).replace(log_directory / target)
    return target


def finalize_result_file(partial_path: Path, fields: dict[str, Any], path: Path) -> None:
    """Append `fields` to the per-request lists in `partial_path`, and rename the file to `path`."""
    with partial_path.open("ab") as file:
        file.write(msgspec.json.format(msgspec.json.encode(fields), indent=1)[1:] + b"\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path.replace(path)
