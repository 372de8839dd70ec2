"""The state of an importer process: its entry lock, its child programs and its progress reports."""

import os
import re
import subprocess
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.host.files import replace_file
from orchestrator.images.errors import DISK_FULL_HINT, ImageError
from orchestrator.images.locks import EntryLock, EntryLockHolder, describe_current_process
from orchestrator.images.store import CacheStore
from orchestrator.model.secrets import SecretRedactor

_PROGRESS_INTERVAL_S = 0.5
_INFO_LINE = re.compile(r"(?:\[INFO\]|INFO:)\s+(.+)")
_ERROR_LINE = re.compile(r"error|fatal|failed|no space left", re.IGNORECASE)
_ANSI_COLOR = re.compile(r"\x1b\[[0-9;]*m")
# (pattern in a program's last output lines, whether the failure is transient, hint)
_KNOWN_FAILURES = (
    (r"no space left|quota exceeded", False, DISK_FULL_HINT),
    (r"\b429\b|too ?many ?requests", True, "The server rate-limits downloads. Wait, or log in for a higher limit."),
    (
        r"conflicting dependencies|ResolutionImpossible",
        False,
        "The image's engine and torch are never replaced. Choose a compatible Dynamo version and image.",
    ),
    (r"\b40[13]\b|unauthorized", False, "Check your login for this server."),
    (
        r"(?:error|code|status):? 5\d\d\b|could not resolve|failed to connect|connection (?:refused|reset)"
        r"|timed out|unexpected eof|transfer closed|checksum mismatch",
        True,
        "If the compute nodes have no internet, set `import_on: login` in the cluster.",
    ),
)


def format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


class ImportSession:
    """A context manager that publishes progress. Its standard output is the import's log, without secrets."""

    def __init__(self, name: str, store: CacheStore, progress_file: Path, env: Mapping[str, str]) -> None:
        self.name = name
        self.store = store
        self.env = env
        self._progress_file = progress_file
        self._stage = "starting"
        self._detail = ""
        self._lock: EntryLock | None = None
        self._output_directory: Path | None = None
        self._mutex = threading.Lock()
        self._closed = threading.Event()
        self._progress_thread = threading.Thread(target=self._write_progress_periodically, daemon=True)

    def __enter__(self) -> ImportSession:
        self._progress_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._progress_thread.join()

    def set_stage(self, stage: str, *, output_directory: Path | None = None) -> None:
        """Report `stage` to waiting processes, with the total size of the files in `output_directory`."""
        self._stage, self._detail, self._output_directory = stage, "", output_directory
        print(stage, flush=True)
        self._write_progress()

    @contextmanager
    def hold_lock(self, key: str) -> Iterator[None]:
        def report_holder(holder: EntryLockHolder) -> None:
            self._stage, self._detail, self._output_directory = str(holder), "", None

        lock = EntryLock(self.store, key)
        with lock.acquire(report_holder):
            self._lock, self._stage = lock, "starting"
            try:
                self._write_progress()
                yield
            finally:
                with self._mutex:
                    self._lock = None

    def run_program(self, argv: Sequence[str | Path], *, env: Mapping[str, str] | None = None) -> None:
        """Run `argv` and log its output. On a non-zero exit, raise ImageError with its error line."""
        variables = {**self.env, **(env or {})}
        redact = SecretRedactor(variables)
        tail: deque[str] = deque(maxlen=30)
        try:
            child = subprocess.Popen(
                argv,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
        except FileNotFoundError:
            raise ImageError(
                f"{argv[0]} is not installed on {os.uname().nodename}",
                hint="Add its directory to the cluster's `path`, or check `runtime` and `import_on`.",
            ) from None
        with child:
            assert child.stdout is not None
            try:
                for raw_line in child.stdout:
                    if line := redact(_ANSI_COLOR.sub("", raw_line).strip()):
                        tail.append(line)
                        with suppress(OSError):  # the log may be on the full disk
                            print(line, flush=True)
                        if stage := _INFO_LINE.match(line):
                            self._detail = stage[1]
            except BaseException:
                child.terminate()
                raise
        if child.returncode:
            raise _build_exit_error(self._stage, child.returncode, tail)

    def _write_progress_periodically(self) -> None:
        while not self._closed.wait(_PROGRESS_INTERVAL_S):
            self._write_progress()

    def _write_progress(self) -> None:
        with self._mutex, suppress(OSError):
            parts = [self._stage, self._detail]
            if (directory := self._output_directory) and directory.is_dir():
                os.utime(directory)
                size = sum(path.stat().st_size for path in directory.iterdir() if path.is_file())
                parts.append(format_size(size) if size >= 1e6 else "")
            progress = ", ".join(filter(None, parts))
            if self._lock:
                self.store.write_json(
                    self._lock.holder_file,
                    EntryLockHolder(process=describe_current_process(), name=self.name, progress=progress),
                )
            replace_file(self._progress_file, progress.encode())


def _build_exit_error(stage: str, exit_status: int, tail: Sequence[str]) -> ImageError:
    if exit_status < 0:
        return ImageError(f"{stage} was killed by signal {-exit_status}", transient=True)
    for pattern, transient, hint in _KNOWN_FAILURES:
        for line in tail:
            if _ERROR_LINE.search(line) and re.search(pattern, line, re.IGNORECASE):
                return ImageError(f"{stage} failed: {line[:500]}", hint=hint, transient=transient)
    error_lines = [line for line in tail if _ERROR_LINE.search(line)] or [f"exit status {exit_status}"]
    return ImageError(f"{stage} failed: {error_lines[-1][:500]}")
