"""Lists the byte ranges of a checkpoint that a node's workers load, in the loader's order."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_INDEX_NAMES = ("model.safetensors.index.json", "consolidated.safetensors.index.json", "pytorch_model.bin.index.json")
_TRAINING_FILE = re.compile(r"training_args|optimizer|scheduler|scaler")
_PARTITION_PATTERNS = {"experts": re.compile(r"\.experts\.(\d+)\."), "layers": re.compile(r"\.layers\.(\d+)\.")}
_HEADER_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100 << 20


class ByteRange(NamedTuple):
    path: Path
    start: int
    end: int


def iterate_checkpoint_ranges(source: Mapping[str, Any]) -> Iterator[ByteRange]:
    """`source` has the fields of `WeightSource`. Raises OSError or ValueError for a damaged checkpoint."""
    paths, tensor_names = _list_weight_files(Path(source["directory"]), source["file_patterns"])
    pattern = _PARTITION_PATTERNS.get(source["partition_by"])
    numbers = [int(match[1]) for name in tensor_names if pattern and (match := pattern.search(name))]
    for path in paths:
        if pattern and numbers and path.suffix == ".safetensors":
            total, index, count = max(numbers) + 1, source["partition_index"], source["partition_count"]
            yield from _iterate_partition(path, pattern, range(total * index // count, total * (index + 1) // count))
        else:
            yield ByteRange(path, 0, path.stat().st_size)


def _list_weight_files(directory: Path, patterns: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Return the files that the engines' default loaders select, and the tensor names in their index."""
    paths = next(filter(None, (list(directory.glob(pattern)) for pattern in patterns)), [])
    paths = [path for path in paths if not (path.name.startswith(".") or _TRAINING_FILE.match(path.name))]
    paths.sort(key=lambda path: [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)])
    for name in _INDEX_NAMES:
        if (directory / name).is_file():
            weight_map = json.loads((directory / name).read_bytes())["weight_map"]
            indexed_names = set(weight_map.values())
            if indexed := [path for path in paths if path.name in indexed_names]:
                return indexed, list(weight_map)
    # Mistral ships each checkpoint twice.
    return [path for path in paths if not path.name.startswith("consolidated")] or paths, []


def _iterate_partition(path: Path, pattern: re.Pattern[str], local_numbers: range) -> Iterator[ByteRange]:
    """Yield all of a safetensors file except the tensors whose number is not in `local_numbers`."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        header = json.loads(file.read(min(header_bytes, _MAX_HEADER_BYTES)))
    data_start = _HEADER_LENGTH_BYTES + header_bytes
    skipped_offsets = sorted(
        tensor["data_offsets"]
        for name, tensor in header.items()
        if (match := pattern.search(name)) and int(match[1]) not in local_numbers
    )
    position = 0
    for start, end in skipped_offsets:
        if data_start + start > position:
            yield ByteRange(path, position, data_start + start)
        position = data_start + end
    if (size := path.stat().st_size) > position:
        yield ByteRange(path, position, size)
