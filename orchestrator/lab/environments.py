"""Virtual environments for the programs that the lab runs, installed once for each user."""

import fcntl
import hashlib
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.lab.machine import LabError

DYNAMO_VERSION = "1.6.1"

type ProgressCallback = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class EnvironmentSpec:
    name: str
    python: str
    """The interpreter versions for which every package has a wheel. uv finds one, or downloads it."""
    requirements: tuple[str, ...]
    overrides: tuple[str, ...] = ()
    """Replace what the packages themselves require, in the format of `uv pip install --override`."""
    constraints: tuple[str, ...] = ()
    """Pins of indirect dependencies, so that a later release of one cannot break a new install."""
    excludes: tuple[str, ...] = ()
    """The names of dependencies that are not installed."""
    extra_files: Mapping[str, str] = field(default_factory=dict)
    """File contents, by path relative to site-packages."""

    @property
    def directory(self) -> Path:
        """A changed spec gets a new directory, so a running lab never loses its programs."""
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:8]
        return cache / "slurmserve" / "environments" / f"{self.name}-{digest}"


def build_dynamo_spec(version: str = DYNAMO_VERSION) -> EnvironmentSpec:
    """Dynamo's frontend and mocker, and the SGLang router."""
    return EnvironmentSpec(
        name=f"dynamo-{version}",
        # On 3.15, Dynamo's pydantic has no wheel, and the router's orjson has none for glibc before 2.39.
        python=">=3.11,<3.15",
        requirements=(f"ai-dynamo=={version}", "sglang-router==0.3.2"),
        # It downloads itself from outside PyPI, and neither the frontend nor the mocker imports it.
        excludes=("aisimulate",),
    )


def install_environment(spec: EnvironmentSpec, report_progress: ProgressCallback | None = None) -> Path:
    """Return the environment's `bin` directory, installing it if needed. Raises LabError if uv fails."""
    directory = spec.directory
    marker = directory / ".installed"
    directory.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{directory}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # `python3` is a symlink, which dangles once the base interpreter is removed.
        if not (marker.exists() and (directory / "bin/python3").exists()):
            if report_progress:
                report_progress(f"Installing {spec.name} in {directory}")
            _create_environment(spec)
            marker.touch()
    return directory / "bin"


def _create_environment(spec: EnvironmentSpec) -> None:
    directory = spec.directory
    _run_uv(
        spec,
        ["venv", "--clear", "--no-project", "--python", spec.python, directory.name],
        hint=f"Install a Python {spec.python}, put it on PATH, and run the command again.",
    )
    options = ["--no-build", "--compile-bytecode", "--python", str(directory)]
    lists = {"overrides": spec.overrides, "constraints": spec.constraints, "excludes": spec.excludes}
    for option, lines in lists.items():
        (directory / f"{option}.txt").write_text("\n".join(lines))
        # uv splits these options' values at spaces, so the path is relative.
        options.append(f"--{option}={directory.name}/{option}.txt")
    _run_uv(
        spec,
        ["pip", "install", *options, *spec.requirements],
        hint="Check the free disk space and the package index (UV_DEFAULT_INDEX), and run the command again.",
    )
    [site_packages] = directory.glob("lib/python*/site-packages")
    for relative_path, content in spec.extra_files.items():
        (site_packages / relative_path).parent.mkdir(exist_ok=True)
        (site_packages / relative_path).write_text(content)


def _run_uv(spec: EnvironmentSpec, arguments: list[str], *, hint: str) -> None:
    argv = [sys.executable, "-m", "uv", "--quiet", *arguments]
    result = subprocess.run(argv, cwd=spec.directory.parent, capture_output=True, text=True)
    if result.returncode:
        raise LabError(
            f"{spec.name} could not be installed:\n{result.stderr.strip()}", where=str(spec.directory), hint=hint
        )
