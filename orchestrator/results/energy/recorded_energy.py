"""Computes the energy of srt-slurm's results from the power samples and window files that it recorded."""

import contextlib
import csv
from collections import defaultdict
from operator import itemgetter
from pathlib import Path

import msgspec

from orchestrator.model.records import replace
from orchestrator.model.results import PointResult
from orchestrator.results.energy.power_series import PowerSeries
from orchestrator.results.energy.window_files import PowerWindowFile
from orchestrator.results.json_files import read_json

_COLUMNS = ("timestamp_unix", "hostname", "gpu_index", "gpu_uuid", "power_w")


class _ManifestDevice(msgspec.Struct):
    hostname: str
    gpu_index: int


class _WindowValidation(msgspec.Struct):
    window_file: str | None
    power_coverage_valid: bool


class _PowerManifest(msgspec.Struct):
    expected_devices: list[_ManifestDevice]
    window_validations: list[_WindowValidation]


def _read_samples(path: Path) -> dict[tuple[str, int], PowerSeries]:
    series: dict[tuple[str, int], PowerSeries] = defaultdict(PowerSeries)
    with (
        contextlib.suppress(OSError, csv.Error, ValueError),
        path.open(newline="", encoding="utf-8-sig", errors="replace") as file,
    ):
        rows = csv.reader(file)
        header = next(rows, [])
        # Each version of srt-slurm's schema has added columns.
        select_columns = itemgetter(*map(header.index, _COLUMNS))
        for row in (row for row in rows if len(row) == len(header)):
            with contextlib.suppress(ValueError):
                timestamp, host, gpu, uuid, watts = select_columns(row)
                series[host, int(gpu)].add_sample(float(timestamp), uuid, float(watts))
    return series


def read_joules_by_result(log_directory: Path) -> dict[Path, float | None]:
    """Return the energy of each result that has a window file, or None where samples do not cover every GPU."""
    joules: dict[Path, float | None] = {}
    for path in log_directory.glob("*/manifest.json"):
        if (manifest := read_json(path, _PowerManifest)) is None:
            continue
        samples = _read_samples(path.with_name("samples.csv"))
        gpus = [samples[device.hostname, device.gpu_index] for device in manifest.expected_devices]
        for window_validation in manifest.window_validations:
            name = window_validation.window_file
            window = read_json(path.parent / name, PowerWindowFile) if name else None
            if window is None:
                continue
            start, end = window.benchmark_start_time_unix, window.benchmark_end_time_unix or 0
            is_valid = window_validation.power_coverage_valid and start < end and gpus
            is_covered = is_valid and all(gpu.find_max_gap_s(start, end) is not None for gpu in gpus)
            joules[log_directory / window.result_path] = (
                sum(gpu.integrate_joules(start, end) for gpu in gpus) if is_covered else None
            )
    return joules


def add_energy_metrics(point: PointResult, joules: float | None) -> PointResult:
    if joules is None:
        return replace(point, notes=(*point.notes, "no energy is shown, as the power samples have gaps"))
    tokens = point.metrics.get("total_output_tokens")
    metrics = {"gpu_joules": joules} | ({"joules_per_token": joules / tokens} if tokens else {})
    return replace(point, metrics=point.metrics | metrics)
