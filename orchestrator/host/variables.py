"""Reads a login node's environment, and identifies the variables that are only valid on one machine."""

import re

from orchestrator.host.base import Host

_MACHINE_VARIABLES = (
    r"PATH|HOME|USER|LOGNAME|SHELL|TMPDIR|PWD|OLDPWD|HOSTNAME|VIRTUAL_ENV|PYTHON(PATH|HOME)|LD_.*|DYLD_.*"
    r"|XDG_.*|SSH_.*|SSL_CERT_.*|CONDA_.*|SLURM_CONF.*|(?i:https?_proxy|no_proxy)"
)


def is_machine_variable(name: str) -> bool:
    return re.fullmatch(_MACHINE_VARIABLES, name) is not None


async def read_login_variables(host: Host) -> dict[str, str]:
    entries = (await host.run_command(["env", "-0"])).stdout.split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries if entry)}
