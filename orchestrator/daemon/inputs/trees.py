"""Computes the digest of a file or a directory tree at a bounded cost."""

import errno
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from orchestrator.daemon.inputs.records import InputDigest
from orchestrator.daemon.inputs.variables import is_ignored

MAX_ENTRY_COUNT = 250_000
TIMEOUT_S = 60.0
# Beyond these limits, a file or a whole tree is compared by size and modification time.
MAX_HASHED_FILE_BYTES = 16 << 20
MAX_HASHED_FILE_COUNT = 20_000
MAX_HASHED_TREE_BYTES = 256 << 20
# Lustre's timestamps have a resolution of 1 s, so a file this new can change again under the same ctime.
_RECENT_NS = 2 * 10**9

SOURCE_SUFFIXES = (".py", ".sh", ".bash", ".cu", ".cuh", ".cc", ".cpp", ".h", ".rs", ".patch")
# Written by interpreters, JIT compilers, editors, Git and Slurm.
_GENERATED_NAME = re.compile(
    r"__pycache__|\.git|\.\w*cache|\.triton|\.nv|\.deep_gemm|\.tilelang|\.ipynb_checkpoints|\.DS_Store|\.nfs\w+"
    r"|\.hypothesis|\.coverage(?:\..*)?"
    r"|nohup\.out|slurm-\w+\.out|.*\.egg-info|.*\.log(?:\.\d+)?|\..*\.sw[a-p]|.*~"
)
_CACHE_NAME = re.compile(r"(?i)(?:.*[._-])?caches?(?:[._-].*)?|huggingface|\.triton|\.nv|\.deep_gemm")
_OUTPUT_NAME = re.compile(r"(?i)(?:.*[._-])?(?:logs?|out|outputs?|results?|artifacts|tmp|wandb)")


class TreeScanSpec(Struct, frozen=True, kw_only=True):
    path: str
    has_outputs: bool = False
    """Jobs may write to it, so subdirectories with the name of a cache or of an output are skipped."""
    by_content: bool = True
    output_paths: tuple[str, ...] = ()
    """Paths in it that the job's commands write to."""
    state_directories: tuple[str, ...] = ()
    """slurmserve's own directories, which are skipped wherever they appear."""
    ignored: tuple[str, ...] = ()


class _FileVersion(NamedTuple):
    path: str
    size: int
    modified_at_ns: int
    changed_at_ns: int
    inode_changed_at_ns: int = 0


class _ScanLimitError(Exception):
    """Its message is an `Input.problem`."""


def is_generated_name(name: str) -> bool:
    return _GENERATED_NAME.fullmatch(name) is not None


def is_cache_name(name: str) -> bool:
    return _CACHE_NAME.fullmatch(name) is not None


def is_output_name(name: str) -> bool:
    return is_cache_name(name) or _OUTPUT_NAME.fullmatch(name) is not None


def has_source_files(directory: str) -> bool:
    """Whether it directly holds code or weights, as SGLang's `mem_cache` does. A JIT cache has code further down."""
    try:
        with os.scandir(directory) as entries:
            return any(
                entry.name.endswith((*SOURCE_SUFFIXES, ".safetensors", ".gguf")) or entry.name == ".git"
                for entry in entries
            )
    except OSError:
        return False


def compute_tree_digest(tree: TreeScanSpec) -> InputDigest:
    """Follows symbolic links. A tree that exceeds a limit or cannot be read has a `problem`."""
    deadline = time.monotonic() + TIMEOUT_S
    try:
        files = sorted(_list_files(tree, deadline))
        small_sizes = [file.size for file in files if file.size <= MAX_HASHED_FILE_BYTES]
        by_content = tree.by_content and len(files) <= MAX_HASHED_FILE_COUNT
        by_content &= sum(small_sizes) <= MAX_HASHED_TREE_BYTES
        digest = hashlib.sha256()
        for file in files:
            version = f"{file.modified_at_ns}"
            if by_content and file.size <= MAX_HASHED_FILE_BYTES:
                _check_deadline(deadline)
                is_recent = time.time_ns() - file.inode_changed_at_ns < _RECENT_NS
                version = (_hash_file if is_recent else _hash_file_cached)(file)
            digest.update(os.fsencode(f"{file.path.removeprefix(tree.path)}\0{file.size}\0{version}\0"))
    except _ScanLimitError as error:
        return InputDigest(problem=str(error), is_oversized=True)
    except OSError as error:
        return InputDigest(problem=f"cannot be read on the login node ({error.strerror})")
    newest = max(files, key=lambda file: file.changed_at_ns, default=_FileVersion(tree.path, 0, 0, 0))
    return InputDigest(
        digest=digest.hexdigest()[:24],
        changed_at_ns=newest.changed_at_ns,
        newest_file=newest.path.removeprefix(tree.path).lstrip("/").encode(errors="replace").decode(),
    )


def _describe_file(path: str, status: os.stat_result) -> _FileVersion:
    # uv and conda hard-link packages from their cache, so an install elsewhere changes the ctime here.
    changed_at_ns = status.st_mtime_ns if status.st_nlink > 1 else status.st_ctime_ns
    return _FileVersion(path, status.st_size, status.st_mtime_ns, changed_at_ns, status.st_ctime_ns)


def _check_deadline(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise _ScanLimitError(f"takes more than {TIMEOUT_S:g} s to compare")


def _hash_file(file: _FileVersion) -> str:
    try:
        with open(file.path, "rb", buffering=0) as stream:
            return hashlib.sha256(stream.read()).hexdigest()
    except PermissionError:
        # The job runs under the same account, so it cannot read the file either.
        return "unreadable"


_hash_file_cached = lru_cache(maxsize=2 * MAX_HASHED_FILE_COUNT)(_hash_file)


def _list_files(tree: TreeScanSpec, deadline: float) -> Iterator[_FileVersion]:
    root = os.stat(tree.path)
    if not stat.S_ISDIR(root.st_mode):
        yield _describe_file(tree.path, root)
        return
    skipped = {os.path.realpath(path) for path in tree.state_directories}
    output_paths, entry_count = set(tree.output_paths), 0
    # Each item: a directory, its real path, and whether it is inside a Python package.
    pending = [(tree.path, os.path.realpath(tree.path), False)]
    visited = {pending[0][1]}
    while pending:
        directory, real_directory, in_package = pending.pop()
        subdirectories = []
        for entry in _list_entries(directory):
            entry_count += 1
            if entry_count > MAX_ENTRY_COUNT:
                raise _ScanLimitError(f"has more than {MAX_ENTRY_COUNT:,} entries, which is too many to compare")
            _check_deadline(deadline)
            if is_generated_name(entry.name) or (tree.ignored and is_ignored(entry.path, tree.ignored)):
                continue
            in_package |= entry.name == "__init__.py"
            try:
                status = entry.stat()
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ELOOP, errno.EACCES, errno.ENOTDIR):
                    continue
                raise
            if stat.S_ISDIR(status.st_mode):
                subdirectories.append(entry)
            elif stat.S_ISREG(status.st_mode) and entry.path not in output_paths:
                yield _describe_file(entry.path, status)
        for entry in sorted(subdirectories, key=lambda entry: entry.name):
            is_output = tree.has_outputs and not in_package and is_output_name(entry.name)
            if (is_output or entry.path in output_paths) and not has_source_files(entry.path):
                continue
            is_link = entry.is_symlink()
            real_path = os.path.realpath(entry.path) if is_link else os.path.join(real_directory, entry.name)
            if real_path in visited and is_link:
                # Its files are listed under another name, so only the link's target can differ.
                yield _FileVersion(f"{entry.path} -> {os.readlink(entry.path)}", MAX_HASHED_FILE_BYTES + 1, 0, 0)
            elif real_path not in skipped:
                visited.add(real_path)
                pending.append((entry.path, real_path, in_package))


def _list_entries(directory: str) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            yield from entries
    except FileNotFoundError:
        return
    except PermissionError:
        # With search permission alone, a job can still open the files in it.
        if os.access(directory, os.X_OK):
            raise
