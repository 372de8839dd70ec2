"""Lists and writes cluster profiles, and updates their keys while preserving the user's comments."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from orchestrator.config.cluster_loader import get_clusters_directory
from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.yaml_reader import read_text
from orchestrator.host import paths
from orchestrator.host.files import replace_file
from orchestrator.model.errors import ConflictError, SlurmserveError, UsageError


def list_profiles(env: Mapping[str, str]) -> dict[str, Path]:
    """Map each name that --cluster accepts to its file."""
    directories = (paths.get_shipped_directory("clusters"), get_clusters_directory(env))
    files = {file.stem: file for directory in directories for file in directory.glob("*.yaml")}
    if paths.get_lab_cluster_file().exists():
        files["lab"] = paths.get_lab_cluster_file()
    return dict(sorted(files.items()))


def get_new_profile_file(name: str, env: Mapping[str, str], *, replace: bool = False) -> Path:
    """Return the path for a new profile. Raise UsageError for an invalid `name`, ConflictError if it exists."""
    if name == "lab" or not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
        raise UsageError(f"`{name}` cannot name a cluster", hint="Use letters, digits, - and _, and not `lab`.")
    file = get_clusters_directory(env) / f"{name}.yaml"
    if file.exists() and not replace:
        raise ConflictError(
            f"the cluster `{name}` exists already, in {file}",
            hint=f"Use it with --cluster {name}, or remove that file to start again.",
        )
    return file


def get_editable_profile_file(source: Path | None, cluster: ClusterConfig, env: Mapping[str, str]) -> Path:
    """Return the file that setup may edit: `source`, or a new file for a shipped profile or srtslurm.yaml."""
    if source is None:
        raise UsageError("no cluster is named", hint="Run `slurmserve cluster init NAME`, then pass --cluster.")
    if source in (paths.get_lab_cluster_file(), paths.get_shipped_directory("clusters") / "lab.yaml"):
        raise UsageError("the lab needs no set-up", hint="Start it with `slurmserve lab up`.")
    if source.name == "srtslurm.yaml" or source.parent == paths.get_shipped_directory("clusters"):
        return get_new_profile_file(re.sub(r"[^\w-]", "-", cluster.cluster), env)
    return source


def write_profile(file: Path, keys: Mapping[str, Any]) -> None:
    _save_text(file, _dump_yaml(keys))


def update_profile(file: Path, cluster: ClusterConfig, keys: Mapping[str, Any]) -> None:
    """Set the top-level `keys`. If `file` does not exist, it is created from `cluster`."""
    if not file.exists():
        write_profile(file, cluster.data(only_given=True) | dict(keys))
        return
    text = read_text(file, str(file))
    root = yaml.compose(text)
    if isinstance(root, yaml.MappingNode) and root.flow_style:
        write_profile(file, yaml.load(text, yaml.BaseLoader) | dict(keys))
        return
    lines = text.splitlines()
    for key, value in reversed(root.value if root else []):
        if key.value in keys:
            while isinstance(value, yaml.SequenceNode) and not value.flow_style:
                value = value.value[-1]  # a block sequence's end mark includes the comments after it
            del lines[key.start_mark.line : value.end_mark.line + bool(value.end_mark.column)]
    _save_text(file, "\n".join([*lines, _dump_yaml(keys)]))


def _dump_yaml(keys: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(keys), sort_keys=False, allow_unicode=True, width=1000)


def _save_text(file: Path, text: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        # `env` may hold credentials.
        replace_file(file.resolve(), text.encode(), mode=file.stat().st_mode & 0o777 if file.exists() else 0o600)
    except OSError as error:
        raise SlurmserveError(f"cannot be written: {error.strerror}", where=str(file)) from error
