"""Audits the measurement windows of a power directory, in the terms of srt-slurm's manifest."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.results.energy.power_series import PowerSeries
from orchestrator.results.energy.window_files import PowerWindowFile, read_window_files
from orchestrator.results.json_files import read_json

MAX_GAP_S = 3.0
_CLOCK_TOLERANCE_S, _CLOCK_TOLERANCE_SHARE = 0.5, 0.01

type DeviceKey = tuple[str, int]
"""A node's name, and the index of a GPU or a CPU socket."""
type WindowKey = tuple[str, int | None]
"""A benchmark type and a concurrency."""


class _ResultTimes(msgspec.Struct):
    benchmark_start_time_unix: float | None = None
    benchmark_end_time_unix: float | None = None
    duration: float | None = None


class WindowAudit(msgspec.Struct):
    """The field names are keys of the manifest."""

    window_validations: list[dict[str, Any]]
    artifact_errors: list[dict[str, Any]]


def check_coverage(
    series_by_device: Mapping[DeviceKey, PowerSeries], start: float, end: float, max_gap_s: float, kind: str = "GPU"
) -> tuple[dict[str, float], dict[str, str]]:
    """Return each device's longest sample gap in the window, and fault messages by srt-slurm's reason codes."""
    gaps: dict[str, float] = {}
    faults: dict[str, str] = {}
    for (host, index), series in sorted(series_by_device.items()):
        name, gap_s = f"{kind} {index} of {host}", series.find_max_gap_s(start, end)
        if len(series.uuids) > 1:
            faults.setdefault("gpu_uuid_changed", f"{name} changed its identity")
        elif gap_s is None:
            message = "was not read at both ends" if series.times else "gave no reading"
            faults.setdefault("measurement_window_not_bracketed", f"{name} {message}")
        else:
            gaps[f"{host}/{next(iter(series.uuids))}"] = gap_s
            if gap_s > max_gap_s:
                faults.setdefault("sample_gap_exceeded", f"{name} gave no reading for {gap_s:.1f} s")
    return gaps, faults


def audit_windows(
    directory: Path,
    log_directory: Path,
    series_by_device: Mapping[DeviceKey, PowerSeries],
    expected_keys: Sequence[WindowKey],
    max_gap_s: float,
) -> WindowAudit:
    """Each of `expected_keys` needs one window that agrees with its result. Without any, every file is expected."""
    audit = WindowAudit([], [])
    windows: list[tuple[WindowKey, str, PowerWindowFile]] = []
    for path, window in read_window_files(directory):
        if window:
            windows.append(((window.benchmark_type, window.concurrency), f"windows/{path.name}", window))
        else:
            audit.artifact_errors.append(_describe_error(f"windows/{path.name}", "measurement_window_malformed"))

    def validate_window(key: WindowKey, name: str, window: PowerWindowFile) -> dict[str, Any]:
        start, end = window.benchmark_start_time_unix, window.benchmark_end_time_unix
        if window.status != "completed" or end is None:
            return _describe_window(key, name, ["measurement_window_incomplete"])
        if fault := _find_result_fault(log_directory / window.result_path, window, compare=bool(expected_keys)):
            return _describe_window(key, name, [fault])
        gaps, faults = check_coverage(series_by_device, start, end, max_gap_s)
        return _describe_window(key, name, list(faults), {} if faults else gaps)

    if not expected_keys:
        audit.window_validations = [validate_window(*entry) for entry in windows]
        return audit
    for key in expected_keys:
        matches = [entry for entry in windows if entry[0] == key]
        if len(matches) == 1:
            audit.window_validations.append(validate_window(*matches[0]))
        else:
            fault = "measurement_window_duplicate" if matches else "measurement_window_missing"
            audit.window_validations.append(_describe_window(key, None, [fault]))
            audit.artifact_errors += [_describe_error(name, fault) for _, name, _ in matches]
    unexpected = (name for key, name, _ in windows if key not in expected_keys)
    audit.artifact_errors += [_describe_error(name, "measurement_window_unexpected") for name in unexpected]
    return audit


def _find_result_fault(path: Path, window: PowerWindowFile, *, compare: bool) -> str | None:
    # The result of an invalid point may have been moved to `invalid/`.
    if not path.is_file():
        return "measurement_window_result_missing"
    start, end, duration = window.benchmark_start_time_unix, window.benchmark_end_time_unix, window.duration
    if not compare:
        return None
    if end is None or duration is None or read_json(path, _ResultTimes) != _ResultTimes(start, end, duration):
        return "measurement_window_result_mismatch"
    if abs(end - start - duration) > max(_CLOCK_TOLERANCE_S, _CLOCK_TOLERANCE_SHARE * duration):
        return "measurement_window_clock_mismatch"
    return None


def _describe_window(
    key: WindowKey, name: str | None, faults: list[str], gaps: dict[str, float] | None = None
) -> dict[str, Any]:
    return {
        "benchmark_type": key[0],
        "concurrency": key[1],
        "window_file": name,
        "power_coverage_valid": not faults,
        "reason_codes": faults,
        "per_device_max_sample_gap_seconds": gaps or {},
    }


def _describe_error(path: str, code: str) -> dict[str, Any]:
    return {"path": path, "reason_codes": [code]}
