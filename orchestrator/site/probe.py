"""The Slurm job of `cluster check`. This module runs as the batch script, and again as a task on each node."""

import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.version import Version

from orchestrator.gpu.registry import detect_gpu_vendor
from orchestrator.host.installation import compute_digest, read_package_files
from orchestrator.host.local import LocalHost
from orchestrator.model.codec import SHARED_FORMAT, decode_json, encode_json
from orchestrator.model.plan import ContainerMount, ContainerSpec, Step
from orchestrator.model.prepared import PreparedArtifacts
from orchestrator.model.records import replace
from orchestrator.model.site import SiteSettings
from orchestrator.site.gpu_check import check_gpus
from orchestrator.slurm.allocation import SlurmAllocation
from orchestrator.slurm.containers.launch import build_cleanup_argv, build_step_command, find_startup_error

SETUP_HINT = "Run `slurmserve cluster setup`."
_RUNTIME_PROGRAMS = {"pyxis": ("enroot", "version"), "apptainer": ("apptainer", "--version")}


@dataclass(frozen=True)
class SiteCheckResult:
    check: str
    status: Literal["ok", "warning", "failed", "unchecked"]
    detail: str
    remedy: str = ""
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class SiteProbeRequest:
    format: int = SHARED_FORMAT
    site: SiteSettings
    architecture: str | None
    markers: dict[str, str]
    """By profile key, such as `jobs_dir`, a path that the login node has created in that directory."""
    lock: str
    package: str
    """The digest of the slurmserve package that submitted the job."""
    oldest_nats: tuple[int, int]
    dynamo: str | None
    prepared: PreparedArtifacts
    gpu_count: int | None = None
    """The GPUs that the job gets on each node, if it asks for them."""
    mount_targets: tuple[str, ...] = ()


def _run_batch_script(request: SiteProbeRequest, request_file: str) -> None:
    allocation = SlurmAllocation(LocalHost(), os.environ)
    with open(request.lock, "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:
            _print_result(
                SiteCheckResult("locks", "failed", f"flock fails: {error.strerror}", "Ask for a mount with `flock`.")
            )
        for index, node in enumerate(allocation.nodes):
            task = [sys.executable, "-I", "-m", __spec__.name, request_file, allocation.batch_node]
            completed = _run_program(*allocation.build_srun_argv("check", [index]), *task)
            print(completed.stdout, end="", flush=True)
            if completed.returncode:
                remedy = "Every node must mount the profile's directories, and have its architecture."
                _print_result(SiteCheckResult("python", "failed", _get_error_line(completed.stderr), remedy, (node,)))
    for image in request.prepared.images:
        _print_result(replace(_check_container(request, allocation, image), nodes=(allocation.batch_node,)))


def _check_container(request: SiteProbeRequest, allocation: SlurmAllocation, image: str) -> SiteCheckResult:
    marker = Path(request.markers["jobs_dir"])
    container = ContainerSpec(image=image, mounts=(ContainerMount(source=str(marker.parent), target="/logs"),))
    argv = ("sh", "-c", f'test -e /logs/{marker.name} && test "$PROBE" = set')
    step = Step(
        name="container", role="service", nodes=(), argv=argv, log="", env={"PROBE": "set"}, container=container
    )
    tag = f"{allocation.job_id}-check"
    command = build_step_command(step, site=request.site, prepared=request.prepared, tag=tag, secrets={})
    srun = allocation.build_srun_argv("container", [allocation.nodes.index(allocation.batch_node)])
    completed = _run_program(*srun, *command.srun_options, *command.argv, env=command.env)
    if cleanup := build_cleanup_argv(request.site.runtime, tag):
        _run_program(*srun, *cleanup)
    if completed.returncode == 0:
        return SiteCheckResult("container", "ok", f"{image} starts, with its mounts and variables")
    reason = find_startup_error(request.site.runtime, completed.returncode, completed.stderr) or _get_error_line(
        completed.stderr
    )
    return SiteCheckResult(
        "container", "failed", f"{image}: {reason}", "Check `runtime` in the profile, then ask the site."
    )


def _check_node(request: SiteProbeRequest, lock_holder: str) -> Iterator[SiteCheckResult]:
    machine = platform.machine()
    if request.architecture in (None, machine):
        yield SiteCheckResult("python", "ok", f"{platform.python_version()} on {machine}")
    else:
        detail = f"the node is {machine}, and the profile says {request.architecture}"
        yield SiteCheckResult("python", "failed", detail, f"Set `architecture: {machine}`. {SETUP_HINT}")
    yield _check_package(request)
    for key, marker in request.markers.items():
        yield _check_directory(key, Path(marker))
    if os.environ["SLURMD_NODENAME"] != lock_holder:
        yield _check_lock(request.lock)
    yield _check_program(request.site, "etcd", "--version", remedy=SETUP_HINT)
    yield _check_nats(request)
    if not request.site.fake_gpus:
        outcome = check_gpus(detect_gpu_vendor(), request.site, request.gpu_count, request.mount_targets)
        yield SiteCheckResult("gpus", *outcome)
    if program := _RUNTIME_PROGRAMS.get(request.site.runtime):
        yield _check_program(request.site, *program, remedy="Add its directory to `path`, or change `runtime`.")


def _check_package(request: SiteProbeRequest) -> SiteCheckResult:
    # Importing these detects a missing library, and caches their bytecode for the first real job.
    modules = "orchestrator.supervisor.attempt.allocation_runner, orchestrator.images.importer, transformers, uvloop"
    completed = _run_program(sys.executable, "-I", "-c", f"import {modules}")
    if completed.returncode:
        return SiteCheckResult("slurmserve", "failed", _get_error_line(completed.stderr), SETUP_HINT)
    if compute_digest(read_package_files()) != request.package:
        return SiteCheckResult("slurmserve", "failed", "the nodes' copy differs from this one", SETUP_HINT)
    return SiteCheckResult("slurmserve", "ok", "the same as here")


def _check_directory(key: str, marker: Path) -> SiteCheckResult:
    if not marker.exists():
        remedy = f"Point {key} at a filesystem that the login and compute nodes share."
        return SiteCheckResult(key, "failed", f"{marker.parent} is not shared with the login node", remedy)
    if not os.access(marker.parent, os.W_OK):
        return SiteCheckResult(key, "failed", f"{marker.parent} is read-only", f"Point {key} at a writable directory.")
    return SiteCheckResult(key, "ok", f"{marker.parent} is shared and writable")


def _check_lock(path: str) -> SiteCheckResult:
    try:
        with open(path) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return SiteCheckResult("locks", "ok", "a lock on one node holds on another")
    except OSError as error:
        return SiteCheckResult("locks", "unchecked", f"{path}: {error.strerror}")
    remedy = "Images stay valid, but may be imported twice. Ask for `flock` on Lustre, or no `local_lock` on NFS."
    return SiteCheckResult("locks", "warning", "a lock on one node does not hold on another", remedy)


def _check_program(site: SiteSettings, name: str, option: str, *, remedy: str) -> SiteCheckResult:
    path = shutil.which(name, path=os.pathsep.join([*site.path, *os.get_exec_path()]))
    if not path:
        return SiteCheckResult(name, "failed", "is not installed", remedy)
    completed = _run_program(path, option)
    if completed.returncode or not (version := re.search(r"\d+\.\d+\.\d+", completed.stdout)):
        return SiteCheckResult(name, "failed", f"{path} does not run: {_get_error_line(completed.stderr)}", remedy)
    return SiteCheckResult(name, "ok", version[0])


def _check_nats(request: SiteProbeRequest) -> SiteCheckResult:
    result = _check_program(request.site, "nats-server", "--version", remedy=SETUP_HINT)
    min_version = "{}.{}".format(*request.oldest_nats)
    if result.status != "ok" or Version(result.detail) >= Version(min_version):
        return result
    consumer = f"Dynamo {request.dynamo}" if request.dynamo else "the oldest Dynamo"
    detail = f"{result.detail}, and {consumer} needs {min_version}"
    return replace(result, status="failed" if request.dynamo else "warning", detail=detail, remedy=SETUP_HINT)


def _run_program(*argv: str, env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(argv, env=os.environ | (env or {}), capture_output=True, errors="replace")
    except OSError as error:
        return subprocess.CompletedProcess(argv, 126, "", str(error))


def _get_error_line(text: str) -> str:
    lines = [line for line in text.splitlines() if line and not line.startswith("srun: error: ")]
    return (lines or text.splitlines() or ["it failed without output"])[-1]


def _print_result(result: SiteCheckResult) -> None:
    print(encode_json(result).decode(), end="", flush=True)


def main(request_file: str, lock_holder: str | None = None) -> None:
    request = decode_json(Path(request_file).read_bytes(), SiteProbeRequest)
    if lock_holder is None:
        _run_batch_script(request, request_file)
        return
    for result in _check_node(request, lock_holder):
        _print_result(replace(result, nodes=(os.environ["SLURMD_NODENAME"],)))


if __name__ == "__main__":
    main(*sys.argv[1:])
