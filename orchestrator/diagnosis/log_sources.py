"""Finds the log files in a directory, and infers the role, node and step of each from its name."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.model.attempt import StepStatus
from orchestrator.model.layout import JobDirectory
from orchestrator.model.plan import WORKER_ROLES

SUPERVISOR_ROLE = "supervisor"
"""The role of a batch script's own output."""
CLIENT_ROLE = "client"
SERVICE_ROLES = ("etcd", "nats", "infra")
"""The roles on which every worker depends."""

_IGNORED_FILES = re.compile(
    r"^\.|\.(?:json|ya?ml|toml|conf|cfg|ini|sh|sbatch|py|pyc|md|csv|tsv|html|png|jpg|svg|pdf|gz|zst|xz|tar|tgz|zip"
    r"|sqsh|safetensors|bin|pt|npy|npz|so|db|wal|snap|sqlite|parquet|arrow|nsys-rep|prom|lock|pid)$"
    r"|^(?:events|samples?|profile_export|raw_prometheus|server_metrics).*\.jsonl$|^(?:core|readme)(?:\.|$)",
    re.IGNORECASE,
)
_IGNORED_DIRECTORIES = ("stacks", "earlier")
"""The stacks of a hung worker, and the logs of bring-ups that a later one replaced."""
_ROLES_BY_NAME = {
    **{role: role for role in (*WORKER_ROLES, *SERVICE_ROLES, "nginx", "mooncake")},
    **dict.fromkeys(("frontend", "router"), "frontend"),
    **dict.fromkeys(("benchmark", "bench", "client", "aiperf", "eval"), CLIENT_ROLE),
    **dict.fromkeys(("sweep", "supervisor", "slurm"), SUPERVISOR_ROLE),
}
_LOG_NAME = re.compile(rf"(?:(?P<node>.+?)[_-])??(?P<role>{'|'.join(_ROLES_BY_NAME)})(?![a-z])(?:_w?(?P<index>\d+))?")


@dataclass(frozen=True, kw_only=True)
class LogSource:
    path: Path
    role: str | None = None
    nodes: tuple[str, ...] = ()
    step: str | None = None
    started_at: float | None = None


def _parse_log_name(path: Path) -> LogSource:
    name = _LOG_NAME.match(path.stem)
    if name is None:
        return LogSource(path=path)
    role = _ROLES_BY_NAME[name["role"]]
    has_index = name["index"] is not None and role not in (SUPERVISOR_ROLE, CLIENT_ROLE)
    return LogSource(
        path=path,
        role=role,
        nodes=(name["node"],) if name["node"] else (),
        step=f"{role}-{name['index']}" if has_index else None,
    )


def find_last_attempt(directory: Path) -> Path:
    """For a job directory, return the directory of its last attempt. Return any other `directory` unchanged."""
    attempts = [int(path.name) for path in directory.glob("attempts/*") if path.name.isdecimal()]
    return JobDirectory(directory).get_attempt(max(attempts)).path if attempts else directory


def _list_log_files(directory: Path) -> list[Path]:
    paths, visited = [], set()
    # An attempt's `logs` can be a symlink into srt-slurm's layout.
    for parent, subdirectories, files in os.walk(directory, followlinks=True):
        visited.add(os.path.realpath(parent))
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(".")
            and name not in _IGNORED_DIRECTORIES
            and os.path.realpath(Path(parent, name)) not in visited
            and (name == "logs" or not Path(parent, name).is_symlink())
        )
        paths += [Path(parent, name) for name in sorted(files) if not _IGNORED_FILES.search(name)]
    return paths


def find_log_sources(directory: Path, steps: Sequence[StepStatus] = ()) -> list[LogSource]:
    """Return the logs of `steps` if given, else every log under `directory`, which may also be a single file."""
    if steps:
        sources = [
            LogSource(path=Path(step.log), role=step.role, nodes=step.nodes, step=step.name, started_at=step.started_at)
            for step in steps
        ]
    else:
        sources = [
            _parse_log_name(path)
            for path in (_list_log_files(find_last_attempt(directory)) if directory.is_dir() else [directory])
        ]
    distinct = {source.path.resolve(): source for source in reversed(sources) if source.path.is_file()}
    return list(reversed(distinct.values()))
