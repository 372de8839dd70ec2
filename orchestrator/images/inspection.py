"""The arguments of `in_image/inspect_script.py`, and the cache file that stores its output."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from msgspec import Struct, field, json

from orchestrator import in_image
from orchestrator.images.records import ImageTask
from orchestrator.images.store import CacheStore, hash_file, hash_values
lazy from orchestrator.frontends.registry import list_inspection_specs

INSPECTION_SCRIPT = Path(in_image.__file__).with_name("inspect_script.py")


class InspectionSummary(Struct, frozen=True, kw_only=True):
    """The fields of an inspection file that preparation reads. The preflight checks read the others."""

    versions: dict[str, str] = field(default_factory=dict)
    failure: str | None = None
    """The error message, if the script could not run."""
    has_python: bool = True


def build_inspection_arguments(output_file: str, programs: Iterable[str] = ()) -> list[str]:
    """Return the script's arguments. `output_file` may be `-`, and empty `programs` selects all."""
    return [output_file, json.encode(list_inspection_specs()).decode(), *programs]


@cache
def get_inspection_name() -> str:
    """Return a file name that changes with the script and the plug-ins, so that images are inspected again."""
    return f"inspection-{hash_values(hash_file(INSPECTION_SCRIPT), build_inspection_arguments('-'))[:12]}.json"


def get_inspection_file(store: CacheStore, task: ImageTask) -> Path:
    return store.get_entry_directory(task.key) / task.inspection
