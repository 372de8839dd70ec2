"""Decides whether a deployment may listen on a port other than 8000."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from orchestrator.model.plan import Plan, Step

DEFAULT_PORT = 8000
_NAMES_DEFAULT_PORT = re.compile(rf"""(?:\S:|port\w*["']?[ =:]+["']?){DEFAULT_PORT}\b""", re.IGNORECASE)
_READS_ENDPOINT = re.compile(r"SLURMSERVE_URL|SRT_FRONTEND_PORT")
_PATH_WORD = re.compile(r"[\w./+-]+")
_MAX_SCRIPT_BYTES = 1 << 20


def requires_default_port(plan: Plan, cwd: str) -> bool:
    """Whether a step of the unbound `plan` may send requests to port 8000, regardless of the actual endpoint."""
    commands = [point.step for point in plan.benchmark.points if point.step and point.reader == "custom"]
    for step in plan.all_steps:
        command = " ".join(step.argv)
        if step in commands or step.role == "service":
            command = "\n".join((command, *_read_scripts(step, cwd)))
        settings = " ".join(f"{name}={value}" for name, value in step.env.items())
        if _NAMES_DEFAULT_PORT.search(f"{command} {settings}"):
            return True
        if step in commands and not _READS_ENDPOINT.search(command):
            return True
    return False


def _read_scripts(step: Step, cwd: str) -> Iterator[str]:
    """Yield the text of each small file that the step's command line names."""
    container = step.container
    mounts = sorted(container.mounts if container else (), key=lambda mount: -len(mount.target))
    for word in set(_PATH_WORD.findall(" ".join(step.argv))):
        path = PurePosixPath((container.workdir or "/") if container else cwd, word)
        host_paths = (Path(m.source, path.relative_to(m.target)) for m in mounts if path.is_relative_to(m.target))
        host_path = next(host_paths, None) if container else Path(path)
        with contextlib.suppress(OSError):
            if host_path and host_path.is_file() and host_path.stat().st_size <= _MAX_SCRIPT_BYTES:
                yield host_path.read_text(errors="replace")
