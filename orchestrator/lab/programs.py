"""Finds and runs the system programs that the lab needs."""

import os
import shutil
import subprocess

from orchestrator.lab.machine import LabError

PACKAGES = {
    "munged": "munge",
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "sbatch": "slurm-client",
    "etcd": "etcd-server",
    "nats-server": "nats-server",
    "ip": "iproute2",
}


def get_search_path() -> str:
    """Return PATH with sbin added: Debian installs servers there, outside an ordinary user's PATH."""
    return os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])


def find_program(program: str) -> str | None:
    path = shutil.which(program, path=get_search_path())
    return os.path.abspath(path) if path else None


def require_programs(*programs: str) -> list[str]:
    """Return the absolute paths of `programs`. Raise LabError with the packages of the missing ones."""
    paths = {program: find_program(program) for program in programs}
    if missing := [program for program, path in paths.items() if not path]:
        packages = " ".join(PACKAGES.get(program, "util-linux") for program in missing)
        raise LabError(
            f"the lab needs {', '.join(missing)}",
            hint=f"Run deploy/quickstart, or on Debian and Ubuntu: sudo apt-get install {packages}",
        )
    return [path for path in paths.values() if path]


def run_program(
    program: str, *arguments: str, stdin: str = "", env: dict[str, str] | None = None, timeout_s: float = 60
) -> subprocess.CompletedProcess[str]:
    argv = [*require_programs(program), *arguments]
    try:
        return subprocess.run(argv, input=stdin, env=env, capture_output=True, text=True, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(argv, 1, "", f"{program} did not end within {timeout_s:g} s")
