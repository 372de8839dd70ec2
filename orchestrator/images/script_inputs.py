"""Finds the input files of a baked setup script, from the paths that appear in its text."""

import re
from pathlib import Path

from orchestrator.images.store import hash_file

_MAX_HASHED_BYTES = 1 << 20
_SCRIPT_SUFFIXES = (".sh", ".bash", ".py")
_COMMENT_OR_OUTPUT = re.compile(r"^\s*#.*|>+\s*\S+", re.MULTILINE)
_WORD = re.compile(r"[\w.+*/-]+")


def fingerprint_script_inputs(script: Path, configs_dir: str | None) -> dict[str, str]:
    """Map each file that `script` names to its checksum, or above 1 MiB to its size and mtime.

    This covers files, directories and glob patterns in `configs_dir` or beside the script, and recursively
    the files that other scripts among them name. A redirection target is not an input.
    """
    inputs: dict[str, str] = {}
    pending = [script]
    while pending:
        for path in _find_named_files(pending.pop(), configs_dir):
            if path != script and str(path) not in inputs:
                status = path.stat()
                is_small = status.st_size <= _MAX_HASHED_BYTES
                inputs[str(path)] = hash_file(path) if is_small else f"{status.st_size} {status.st_mtime_ns}"
                if is_small and path.suffix in _SCRIPT_SUFFIXES:
                    pending.append(path)
    return dict(sorted(inputs.items()))


def _find_named_files(script: Path, configs_dir: str | None) -> list[Path]:
    directories = {script.parent, Path(configs_dir or script.parent)}
    text = _COMMENT_OR_OUTPUT.sub("", script.read_text(errors="replace"))
    # Try every path suffix of a word such as `$DIR/fix.patch`, because the variable's value is unknown.
    words = (word.split("/") for word in set(_WORD.findall(text)))
    tails = {"/".join(parts[index:]).strip("/") for parts in words for index in range(len(parts))}
    patterns = (tail for tail in tails if tail.strip("*./") and ".." not in tail.split("/"))
    matches = (path for pattern in patterns for directory in directories for path in directory.glob(pattern))
    return [
        file
        for path in matches
        for file in (path, *path.rglob("*"))
        if file.is_file() and {".git", "__pycache__"}.isdisjoint(file.parts)
    ]
