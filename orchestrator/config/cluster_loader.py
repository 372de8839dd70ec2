"""Finds and loads a cluster file."""

import os
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.problems import ConfigError, ConfigProblem, make_problem, suggest_choice
from orchestrator.config.validation import unsupported_keys
from orchestrator.config.validation.schema_validator import SchemaValidator
from orchestrator.config.yaml_reader import read_document, read_text
from orchestrator.host import paths
from orchestrator.model.errors import NotFoundError
from orchestrator.model.records import replace

_SRTSLURM_FILE_NAME = "srtslurm.yaml"
_DIRECTORY_KEYS = ("srtctl_root", "output_dir", "jobs_dir", "images_dir", "cache_dir", "configs_dir")
_DIRECTORY_LIST_KEYS = ("rule_dirs", "path")
_ALIAS_KEYS = ("model_paths", "containers")


def get_clusters_directory(env: Mapping[str, str]) -> Path:
    """Return the directory of the user's cluster files, each named `NAME.yaml`."""
    return Path(env.get("XDG_CONFIG_HOME") or _get_home_directory(env) / ".config") / "slurmserve" / "clusters"


def find_cluster_file(name_or_file: str | None, *, cwd: Path, env: Mapping[str, str]) -> Path | None:
    """Return None if no cluster is named and neither `cwd` nor its two parents have an srtslurm.yaml."""
    requested = name_or_file or env.get("SLURMSERVE_CLUSTER") or env.get("SRTSLURM_CONFIG")
    if not requested:
        candidates = (directory / _SRTSLURM_FILE_NAME for directory in (cwd, *cwd.parents[:2]))
        return next((file for file in candidates if os.path.isfile(file)), None)
    if "/" in requested or requested.lower().endswith((".yaml", ".yml")):
        return cwd / requested
    files_by_name = {
        file.stem: file
        for directory in (paths.get_shipped_directory("clusters"), get_clusters_directory(env))
        for file in directory.glob("*.yaml")
    }
    if paths.get_lab_cluster_file().exists():
        files_by_name["lab"] = paths.get_lab_cluster_file()
    if requested not in files_by_name and not os.path.isfile(cwd / requested):
        suggestion = suggest_choice(requested, sorted(files_by_name))
        hint = f"{suggestion} `slurmserve cluster init` writes a profile for this site."
        raise NotFoundError(f"there is no cluster `{requested}`", hint=hint)
    return files_by_name.get(requested, cwd / requested)


def load_cluster(name_or_file: str | None, *, cwd: Path, env: Mapping[str, str]) -> ClusterConfig:
    """Return the cluster with absolute paths, and with `jobs_dir`, `images_dir` and `cache_dir` set.

    Raise NotFoundError for an unknown name, and ConfigError for an invalid file.
    """
    file = find_cluster_file(name_or_file, cwd=cwd, env=env)
    path = str(file or "the default cluster")
    document = read_document(read_text(file, path) if file else "", path, may_be_empty=True)
    tree, problems = unsupported_keys.check_unsupported_keys(document.tree, unsupported_keys.CLUSTER_KEYS)
    validator = SchemaValidator(tree, ClusterConfig, {})
    cluster = validator.validate()
    problems += [*document.warnings, *validator.problems]
    if file and not tree:
        problems.append(ConfigProblem("no-effect", "is empty, so every key has its default", fatal=False))
    changes: dict[str, Any] = {}
    if cluster:
        try:
            changes = _resolve_paths(cluster, file or cwd / "default", env)
        except _ClusterPathError as error:
            key, message, fix = error.args
            problems.append(make_problem(tree, (key,), "bad-value", message, fix))
    errors: list[ConfigProblem] = [problem for problem in problems if problem.fatal]
    if cluster is None or errors:
        raise ConfigError(path, errors)
    return replace(cluster.with_changes(**changes), warnings=tuple(problem.describe(path) for problem in problems))


class _ClusterPathError(Exception):
    """The arguments are the key, the message and the suggested fix."""


def _get_home_directory(env: Mapping[str, str]) -> Path:
    return Path(env.get("HOME") or Path.home())


def _resolve_paths(cluster: ClusterConfig, file: Path, env: Mapping[str, str]) -> dict[str, Any]:
    def make_absolute(key: str, text: str) -> str:
        if cluster.ssh:
            if not text.startswith("/"):
                raise _ClusterPathError(key, f"with `ssh`, `{key}` is a path on the login node", "Make it absolute.")
            return text
        template = Template(str(_get_home_directory(env)) + text[1:] if text.partition("/")[0] == "~" else text)
        if unset := [name for name in template.get_identifiers() if name not in env]:
            raise _ClusterPathError(key, f"`{key}` uses ${unset[0]}, which is not set", "Export it.")
        return os.path.normpath(file.parent / template.safe_substitute(env))

    changes: dict[str, Any] = {
        key: make_absolute(key, text) for key in _DIRECTORY_KEYS if (text := getattr(cluster, key))
    }
    for key in _DIRECTORY_LIST_KEYS:
        changes[key] = tuple(make_absolute(key, text) for text in getattr(cluster, key))
    for key in _ALIAS_KEYS:
        changes[key] = {
            alias: make_absolute(key, text) if text.startswith(("./", "../", "~/")) else text
            for alias, text in getattr(cluster, key).items()
        }
    if cluster.python and "/" in cluster.python:
        changes["python"] = make_absolute("python", cluster.python)
    name = changes["cluster"] = cluster.cluster if "cluster" in cluster.given else file.stem
    if file.name == _SRTSLURM_FILE_NAME and not cluster.ssh and (file.parent / "configs").is_dir():
        changes.setdefault("srtctl_root", os.path.normpath(file.parent))
    if root := changes.get("srtctl_root"):
        changes.setdefault("configs_dir", f"{root}/configs")
        # An srt-slurm checkout keeps etcd and nats-server in configs/.
        changes["path"] = changes["path"] or (changes["configs_dir"],)
        scripts = f"{root}/benchmarks"
        if not cluster.ssh and os.path.isdir(scripts) and "/benchmarks" not in cluster.default_mounts.values():
            changes["default_mounts"] = {scripts: "/benchmarks"} | cluster.default_mounts

    if outputs := changes.get("output_dir") or (root and f"{root}/outputs"):
        data_directory = _choose_data_directory(Path(outputs), is_remote=bool(cluster.ssh))
    elif "jobs_dir" in changes:
        data_directory = Path(changes["jobs_dir"]).parent
    elif cluster.ssh:
        raise _ClusterPathError(
            "ssh", "with `ssh`, `jobs_dir` is needed", "Set it to a directory on the shared filesystem."
        )
    elif name == "lab":
        data_directory = paths.get_lab_cluster_file().parent
    else:
        data_directory = Path(env.get("XDG_DATA_HOME") or _get_home_directory(env) / ".local/share", "slurmserve", name)
    return {f"{kind}_dir": str(data_directory / kind) for kind in ("jobs", "images", "cache")} | changes


def _choose_data_directory(outputs: Path, *, is_remote: bool) -> Path:
    """Prefer a sibling of `outputs`, which is on the same shared filesystem: launchers delete `outputs` itself."""
    inside = outputs / "slurmserve"
    if is_remote or os.path.isdir(inside):
        return inside
    is_parent_read_only = os.path.isdir(outputs.parent) and not os.access(outputs.parent, os.W_OK)
    return inside if is_parent_read_only or os.path.ismount(outputs) else outputs.parent / ".slurmserve"
