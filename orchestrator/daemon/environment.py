"""The environment that a job inherits from its submitter."""

import os
import shutil
from collections.abc import Mapping

from orchestrator.gpu.registry import SLURM_GPU_MASK_VARIABLES
from orchestrator.host.base import Host
from orchestrator.host.variables import is_machine_variable, read_login_variables
from orchestrator.slurm.environment import filter_job_environment

_ALLOCATION_VARIABLES = (*SLURM_GPU_MASK_VARIABLES, "HOSTNAME")
_ACCOUNT_VARIABLES = ("PATH", "HOME", "USER", "LOGNAME", "LANG")
_CONTROLLER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER")


def build_submitter_env(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` without the variables of any Slurm allocation that the submitter is running in."""
    excluded = _ALLOCATION_VARIABLES if "SLURM_JOB_ID" in env else ()
    inherited = {name: value for name, value in filter_job_environment(env).items() if name not in excluded}
    return {name: os.environ[name] for name in _ACCOUNT_VARIABLES if name in os.environ} | inherited


async def build_host_env(env: Mapping[str, str], host: Host) -> dict[str, str]:
    """Return `env` for `host`. On an SSH host, paths and account variables come from its login environment."""
    if host.is_local:
        return dict(env)
    remote = await read_login_variables(host)
    return remote | {name: value for name, value in env.items() if not is_machine_variable(name)}


def build_slurm_env(env: Mapping[str, str], cluster_env: Mapping[str, str], host: Host) -> dict[str, str]:
    """Return the variables that select the submitter's Slurm. Jobs with equal values share one poller."""
    slurm_env = {name: env[name] for name in _CONTROLLER_VARIABLES if name in env}
    squeue = shutil.which("squeue", path=env.get("PATH")) if host.is_local else None
    if squeue and os.path.dirname(squeue) not in ("/usr/bin", "/bin"):
        slurm_env["PATH"] = os.pathsep.join((os.path.dirname(squeue), os.defpath))
    return slurm_env | dict(cluster_env)
