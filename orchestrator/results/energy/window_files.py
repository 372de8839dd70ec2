"""Reads and writes `windows/*.json` in the power directory: the time span of each result, in srt-slurm's format."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from orchestrator.results.json_files import read_json, write_json

CLOCK_SOURCE = "head_node_unix_clock"


class PowerWindowFile(msgspec.Struct, kw_only=True):
    schema_version: int = 1
    benchmark_type: str
    result_path: str
    concurrency: int | None
    benchmark_start_time_unix: float
    benchmark_end_time_unix: float | None = None
    duration: float | None = None
    clock_source: str = CLOCK_SOURCE
    status: str = "completed"
    reason: str | None = None


def write_window_file(directory: Path, window: PowerWindowFile) -> None:
    """Write `window` under its result's name, plus the result's directory name if another result has that name."""
    path = directory / "windows" / f"{Path(window.result_path).stem}.json"
    if (other := read_json(path, PowerWindowFile)) and other.result_path != window.result_path:
        path = path.with_stem(f"{path.stem}_{Path(window.result_path).parent.name}")
    write_json(path, window)


def read_window_files(directory: Path) -> Iterator[tuple[Path, PowerWindowFile | None]]:
    return ((path, read_json(path, PowerWindowFile)) for path in sorted(directory.glob("windows/*.json")))
