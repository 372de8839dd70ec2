"""Finds the jobs under a directory, and reads what srt-slurm recorded about each."""

import os
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from orchestrator.config.recipes import RecipeVariant, load_text
from orchestrator.config.yaml_reader import read_document, read_text
from orchestrator.engines.simulation import is_simulated_engine
from orchestrator.model.errors import SlurmserveError
from orchestrator.results.json_files import read_json

_JOB_FILES = ("config.yaml", "sbatch_script.sh", "order.json")
_MAX_DEPTH_IN_LOGS = 4
_ROLES = ("prefill", "decode", "agg")


@dataclass(frozen=True, kw_only=True)
class SrtSlurmRecord:
    name: str
    provenance: dict[str, Any]
    gpus: int | None
    benchmark: str | None
    created_at: float = 0.0
    remark: str = ""


@dataclass
class ResultDirectory:
    """A directory, or a single file, whose results share one record."""

    path: Path
    files: list[Path] = field(default_factory=list)
    """Its JSON files, without those of the job directories inside it."""
    is_job: bool = False
    """Whether it is a job directory of slurmserve or srt-slurm, and so should have results."""
    has_attempts: bool = False
    """Whether it is a slurmserve job directory, whose `files` are not listed."""
    errors: list[str] = field(default_factory=list)


def find_result_directories(root: Path, *, detect_jobs: bool = True) -> list[ResultDirectory]:
    """Return `root` and each job directory under it. Every JSON file belongs to the nearest of them."""
    if not root.is_dir():
        return [ResultDirectory(root, [root])]
    directories = [ResultDirectory(root)]
    visited: set[tuple[int, int]] = set()

    def scan_directory(path: Path, owner: ResultDirectory) -> None:
        try:
            status = path.stat()
            if (status.st_dev, status.st_ino) in visited:
                return
            visited.add((status.st_dev, status.st_ino))
            entries = {entry.name: entry for entry in os.scandir(path) if not entry.name.startswith(".")}
        except OSError as error:
            owner.errors.append(f"{path} cannot be read: {error.strerror}.")
            return
        has_attempts = "attempts" in entries or entries.keys() >= {"job.json", "spec.json"}
        if detect_jobs and (has_attempts or _is_srt_slurm_job(path, entries)):
            if path != root:
                directories.append(owner := ResultDirectory(path))
            owner.is_job, owner.has_attempts = True, has_attempts
            if has_attempts:
                return
        for name in sorted(entries, key=lambda name: (len(name), name)):
            entry = entries[name]
            if name.lower().endswith((".json", ".jsonl")) and entry.is_file():
                owner.files.append(path / name)
            # A link inside a job leads to a cache or a data set. One outside may lead to a job.
            elif name not in ("earlier", "profiles") and entry.is_dir(
                follow_symlinks=not owner.is_job or name == "logs"
            ):
                scan_directory(path / name, owner)

    scan_directory(root, directories[0])
    return directories


def _is_srt_slurm_job(path: Path, entries: dict[str, os.DirEntry[str]]) -> bool:
    if "logs" in entries:
        # AIPerf has a `logs` directory among its artifacts.
        return "config.yaml" in entries or not os.path.exists(path / "logs/aiperf.log")
    # srt-slurm uploads only `logs`, with copies of the job's other files in it.
    return "sbatch_script.sh" in entries and path.name != "logs"


def parse_timestamp(value: object) -> float:
    """Read `2026-09-10 12:00:00` or sa-bench's `20260910-120000` as UTC. Anything else gives 0."""
    try:
        return datetime.fromisoformat(str(value)).replace(tzinfo=UTC).timestamp()
    except ValueError:
        return 0.0


def _read_json_object(path: Path | None) -> dict[str, Any]:
    return (path and read_json(path, dict[str, Any])) or {}


def _read_recipe(directory: Path) -> tuple[dict[str, Any], str]:
    """Return the recipe and a remark. Defaults are filled in, as in slurmserve jobs, for comparison."""
    path = next(
        (path for path in (*sorted(directory.glob("config_*.yaml")), directory / "config.yaml") if path.is_file()), None
    )
    if path is None:
        return {}, ""
    try:
        text = read_text(path, str(path))
        loaded = list(load_text(text, name=str(path)))
        if len(loaded) == 1 and isinstance(loaded[0], RecipeVariant):
            return loaded[0].recipe.data(nulls=False), ""
        remark = f"slurmserve does not load {path.name} as one recipe, so its raw keys are shown."
        return dict(read_document(text, str(path)).tree), remark
    except SlurmserveError:
        return {}, f"{path.name} cannot be read."


def find_enclosing_job(path: Path) -> Path:
    """For a `logs` directory or anything inside one, return the directory above it. Otherwise, `path`."""
    path = path.absolute()
    for candidate in (path, *path.parents[:_MAX_DEPTH_IN_LOGS]):
        if candidate.name == "logs" and any(map(os.path.exists, (candidate.parent / name for name in _JOB_FILES))):
            return candidate.parent
    return path


def read_srt_slurm_record(directory: Path) -> SrtSlurmRecord:
    """Read the recipe, metadata and worker fingerprint of an srt-slurm job. Any of them may be missing."""
    recipe, remark = _read_recipe(directory)
    job = _read_json_object(next((path for path in directory.glob("*.json") if re.fullmatch(r"\d+", path.stem)), None))
    fingerprints = (*directory.glob("logs/fingerprint_*.json"), *directory.glob("fingerprint_*.json"))
    worker = _read_json_object(min(fingerprints, default=None))
    frameworks, resources = worker.get("frameworks"), job.get("resources")
    versions = {name: worker.get(f"{name}_version") for name in ("cuda", "nccl")}
    versions |= frameworks if isinstance(frameworks, dict) else {}
    resources = resources if isinstance(resources, dict) else {}
    sizes = [(resources.get(f"{role}_workers"), resources.get(f"gpus_per_{role}")) for role in _ROLES]
    benchmark, engine = recipe.get("benchmark"), str(job.get("backend_type"))
    return SrtSlurmRecord(
        name=str(recipe.get("name") or job.get("job_name") or directory.resolve().name),
        provenance={
            "recipe": recipe,
            "engine": engine if is_simulated_engine(engine) else None,
            "versions": {name: version for name, version in versions.items() if version != "unavailable"},
        },
        gpus=sum(count * size for count, size in sizes if type(count) is type(size) is int) or None,
        benchmark=str(benchmark["type"]) if isinstance(benchmark, dict) and "type" in benchmark else None,
        created_at=parse_timestamp(job.get("generated_at")),
        remark=remark,
    )
