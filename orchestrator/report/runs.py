"""The input of reports and comparisons: runs, each with its points and its flattened provenance (facts)."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from orchestrator.engines.simulation import is_simulated_engine
from orchestrator.model.frontier import PointStatus
from orchestrator.model.results import PointResult
from orchestrator.model.secret_names import is_secret_name
from orchestrator.model.secrets import MASK

# These differ between any two runs, or follow from the rest.
_IGNORED_KEYS = frozenset(
    {"format", "job", "attempt", "name", "point", "nodes", "load", "fingerprint", "sweep", "tags", "unchecked"}
    | {"reused_deployment", "recipe.name", "recipe.schema", "mocker", "url"}
)
# `isinstance(value, a | b)` would build a union for each value.
_MAPPING_TYPES = (dict, frozendict)
_SEQUENCE_TYPES = (list, tuple)
_DATASET_KEYS = ("bench.dataset_path", "recipe.benchmark.dataset_path", "recipe.benchmark.trace_file")
_ENGINE_KEY = re.compile(r"engine|recipe\.(?:engine|backend|roles\.\w+\.engine)(?:\.type)?")
# The runs of a sweep share their keys.
_match_engine_key = lru_cache(maxsize=4096)(_ENGINE_KEY.fullmatch)


@dataclass(frozen=True, kw_only=True, eq=False)
class BenchmarkRun:
    id: str
    """A job's id, or a directory."""
    name: str
    points: tuple[PointResult, ...]
    facts: Mapping[str, str]
    """By dotted key: `recipe.benchmark.isl`, `versions.sglang`, `gpu_type`..."""
    remark: str = ""
    """A warning for the reader, for example that the job failed before its last point."""
    is_complete: bool = True
    """False when a job lacks some of its planned points, or its records cannot be read."""
    created_at: float = 0.0
    """0 when no file records it. Modification times do not survive a copy, so they are never used."""

    @property
    def model(self) -> str:
        return self.facts.get("recipe.model.path") or self.facts.get("model", "")

    @property
    def dataset_path(self) -> str:
        return next(filter(None, map(self.facts.get, _DATASET_KEYS)), "")

    @property
    def gpu_type(self) -> str:
        return self.facts.get("gpu_type") or self.facts.get("recipe.resources.gpu_type", "")

    @property
    def versions(self) -> dict[str, str]:
        return {
            key.removeprefix("versions."): value for key, value in self.facts.items() if key.startswith("versions.")
        }

    @property
    def has_rehearsal(self) -> bool:
        return any(point.rehearsal for point in self.points)

    @property
    def has_mocker(self) -> bool:
        return any(point.mocker for point in self.points)


def flatten_provenance(provenance: Mapping[str, Any]) -> dict[str, str]:
    """Return `provenance` as strings by dotted key, masking the values of keys that name a secret."""
    images = provenance.get("images") or {}
    versions = {name: version for image in images.values() for name, version in image.get("versions", {}).items()}
    digests = {key: image.get("digest") for key, image in images.items()}
    workload = (provenance.get("load") or {}).get("workload")
    facts: dict[str, str] = {}
    _add_facts(facts, "", {"versions": versions, "workload": workload, **provenance, "images": digests})
    return facts


def uses_mocker(facts: Mapping[str, str]) -> bool:
    """Whether the facts show a mocker as an engine. Results of srt-slurm and of 0.1.0 have no `mocker` flag."""
    return any(is_simulated_engine(facts[key]) for key in filter(_match_engine_key, facts))


@lru_cache(maxsize=4096)
def _describe_key(prefix: str, key: str) -> tuple[str, bool] | None:
    """Return the dotted key and whether it names a secret, or None if it is ignored."""
    path = prefix + key
    return None if path in _IGNORED_KEYS else (path, is_secret_name(path.rpartition(".")[2]))


def _add_facts(facts: dict[str, str], prefix: str, values: Mapping[Any, Any]) -> None:
    for key, value in values.items():
        if value is None or not (description := _describe_key(prefix, str(key))):
            continue
        path, is_secret = description
        if isinstance(value, _MAPPING_TYPES):
            _add_facts(facts, f"{path}.", value)
        elif is_secret:
            facts[path] = MASK
        elif not isinstance(value, _SEQUENCE_TYPES):
            facts[path] = str(value).lower() if isinstance(value, bool) else str(value)
        elif any(isinstance(item, _MAPPING_TYPES) for item in value):
            _add_facts(facts, f"{path}.", dict(enumerate(value)))
        elif value:
            facts[path] = " ".join(map(str, value))


def get_point_status(point: PointResult) -> PointStatus:
    """Return the verdict, or `rehearsal` or `mocker` for a valid point of a simulated engine."""
    if point.verdict != "valid":
        return point.verdict
    return "rehearsal" if point.rehearsal else "mocker" if point.mocker else "valid"
