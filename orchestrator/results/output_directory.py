"""Chooses the path of a result under `slurmserve bench --output`, so that no earlier result is overwritten."""

import hashlib
from itertools import count
from pathlib import Path

import msgspec

from orchestrator.model.codec import encode_json
from orchestrator.model.load import LoadSpec
from orchestrator.model.records import replace
from orchestrator.results.result_file import get_invalid_name


class _StoredProvenance(msgspec.Struct):
    load: LoadSpec


class _StoredResultHeader(msgspec.Struct):
    model_id: str
    provenance: _StoredProvenance


def reserve_result_path(directory: Path, model: str, load: LoadSpec, *, is_valid: bool) -> Path:
    """Return a free path. Results of other workloads keep their names; one of this workload gets `earlier_`."""
    workload_id = _compute_workload_id(model, load)
    label = f"isl_{load.isl}_osl_{load.osl}" if load.isl else load.workload
    name = f"results_concurrency_{load.concurrency}.json"
    qualified_name = f"results_concurrency_{load.concurrency}_{label}_{workload_id}.json"
    if _find_results(directory, qualified_name) or any(
        _read_workload_id(path) not in (workload_id, None) for path in _find_results(directory, name)
    ):
        name = qualified_name
    # Under its original name, a superseded result would be mistaken for this run's.
    for path in _find_results(directory, name):
        prefixes = ("earlier_" if number == 1 else f"earlier_{number}_" for number in count(1))
        targets = (path.with_name(prefix + path.name) for prefix in prefixes)
        path.rename(next(target for target in targets if not target.exists()))
    return directory / (name if is_valid else get_invalid_name(name))


def _find_results(directory: Path, name: str) -> list[Path]:
    return [path for path in (directory / name, directory / get_invalid_name(name)) if path.exists()]


def _compute_workload_id(model: str, load: LoadSpec) -> str:
    """Equal for two loads that differ only in their sample of the same workload."""
    workload = replace(
        load, requests=0, warmup_requests=0, seed=0, tokenizer="", trust_remote_code=False, chat_frame=None
    )
    return hashlib.sha256(encode_json((model, workload))).hexdigest()[:8]


def _read_workload_id(path: Path) -> str | None:
    """None for a file that is damaged or that another program wrote."""
    try:
        result = msgspec.json.decode(path.read_bytes(), type=_StoredResultHeader)
    except msgspec.DecodeError:
        return None
    return _compute_workload_id(result.model_id, result.provenance.load)
