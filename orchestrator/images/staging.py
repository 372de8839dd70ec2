"""Copies a model to a node-local disk: `python -m orchestrator.images.staging SOURCE TARGET`."""

import fcntl
import filecmp
import os
import shutil
import sys
import time
from pathlib import Path
from typing import NoReturn
lazy from concurrent.futures import Executor, ThreadPoolExecutor

# A single stream rarely saturates the link to a parallel filesystem.
_COPY_THREAD_COUNT = 16
_MANIFEST_FILE = ".slurmserve-staged"
_COMPARISON_FILE = ".slurmserve-compared"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def build_staging_argv(python: str, source: str, target: str) -> tuple[str, ...]:
    return (python, "-I", "-m", "orchestrator.images.staging", source, target)


def stage_model(source: Path, target: Path) -> tuple[int, int]:
    """Mirror `source` in `target`, following symbolic links. Return the counts of files and bytes copied.

    Each file is replaced atomically and keeps its source's mtime, so a later job copies only changed files.
    Only files that the manifest lists are replaced or removed. Raises FileExistsError for any other file that
    would change the model.
    """
    expected = {
        str(Path(directory, name).relative_to(source)): Path(directory, name).stat()
        for directory, _, names in os.walk(source, onerror=_raise_error, followlinks=True)
        for name in names
        if name not in (_MANIFEST_FILE, _COMPARISON_FILE) and ".git" not in Path(directory).relative_to(source).parts
    }
    target.mkdir(parents=True, exist_ok=True)
    if target.samefile(source):
        return 0, 0
    with (target / _MANIFEST_FILE).open("a+") as manifest, ThreadPoolExecutor(_COPY_THREAD_COUNT) as pool:
        fcntl.flock(manifest, fcntl.LOCK_EX)
        manifest.seek(0)
        owned = set(manifest.read().splitlines())
        foreign = {name for name in expected.keys() - owned if os.path.lexists(target / name)}
        _require_equal_content(source, target, foreign, pool)
        for path in target.iterdir():
            if path.name.endswith(WEIGHT_SUFFIXES) and path.name not in owned | expected.keys():
                _raise_foreign_file(path, f"is not in {source}, and an engine would load it")

        # Remove the shards of an earlier revision, which an engine would also load.
        for name in owned - expected.keys():
            (target / name).unlink(missing_ok=True)
        owned = expected.keys() - foreign
        manifest.truncate(0)
        manifest.writelines(f"{name}\n" for name in sorted(owned))
        manifest.flush()

        stale = [name for name in owned if _get_size_and_mtime(target / name) != _get_size_and_mtime(source / name)]
        stale.sort(key=lambda name: -expected[name].st_size)
        for name in pool.map(lambda name: _copy_file(source, target, name), stale):
            print(f"copied {name}", flush=True)
    return len(stale), sum(expected[name].st_size for name in stale)


def _require_equal_content(source: Path, target: Path, names: set[str], pool: Executor) -> None:
    """Raise FileExistsError if one of `names`, which another program copied, differs from its source.

    A pair of files is compared again only if the size or mtime of either has changed.
    """
    comparison_file = target / _COMPARISON_FILE
    compared_lines = set(comparison_file.read_text().splitlines()) if comparison_file.exists() else set()

    def compare_file(name: str) -> str:
        line = f"{name} {_get_size_and_mtime(source / name)} {_get_size_and_mtime(target / name)}"
        if line not in compared_lines and not filecmp.cmp(source / name, target / name, shallow=False):
            _raise_foreign_file(target / name, f"differs from {source / name}")
        return line

    if lines := set(pool.map(compare_file, names)):
        comparison_file.write_text("\n".join(lines))


def _raise_foreign_file(path: Path, problem: str) -> NoReturn:
    raise FileExistsError(
        f"{path} {problem}. slurmserve did not create it: remove it, or choose another model.stage_dir"
    )


def _raise_error(error: OSError) -> None:
    raise error


def _get_size_and_mtime(path: Path) -> tuple[int, int] | None:
    status = path.stat() if path.is_file() else None
    return (status.st_size, status.st_mtime_ns) if status else None


def _copy_file(source: Path, target: Path, name: str) -> str:
    path = target / name
    partial = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        status = (source / name).stat()
        shutil.copyfile(source / name, partial)
        os.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return name


def main(source: str, target: str) -> None:
    started = time.monotonic()
    try:
        file_count, byte_count = stage_model(Path(source), Path(target))
    except OSError as error:
        sys.exit(f"ERROR: the model could not be staged in {target}: {error}")
    print(f"staged {file_count} files, {byte_count / 1e9:.1f} GB, in {time.monotonic() - started:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
