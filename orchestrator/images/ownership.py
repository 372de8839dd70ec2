"""Distinguishes the cache's files from foreign ones, because `images_dir` may be any directory."""

import re
from pathlib import Path

_KEY = r"\w+-[0-9a-f]{32}"
KEY_NAME = re.compile(_KEY)
WORKSPACE_NAME = re.compile(rf"(?P<key>{_KEY})@(?P<host>[^@/]+)@[0-9a-f]{{8}}")
RUN_NAME = re.compile(rf"(?P<key>{_KEY})\.[0-9a-f]{{8}}")


def _compile_file_names(pattern: str) -> re.Pattern[str]:
    """Also matches the temporary file that `replace_file` leaves when its process is killed."""
    return re.compile(rf"{pattern}|\.({pattern})\.[0-9a-f]{{8}}")


ENTRY_FILE_NAMES = _compile_file_names(r"image\.sqsh|record\.json|inspection-[0-9a-f]{12}\.json")
RUN_FILE_NAMES = _compile_file_names(r"work\.json|progress|log|outcome\.json")


def is_directory_named(path: Path, name: re.Pattern[str]) -> bool:
    """Return whether `path` is a directory that matches `name`. The cache creates no symbolic links."""
    return bool(name.fullmatch(path.name)) and path.is_dir(follow_symlinks=False)


def list_foreign_files(directory: Path, own_names: re.Pattern[str]) -> list[Path]:
    """Return the entries of `directory` other than regular files that match `own_names`."""
    return sorted(
        path
        for path in directory.iterdir()
        if not (own_names.fullmatch(path.name) and path.is_file(follow_symlinks=False))
    )
