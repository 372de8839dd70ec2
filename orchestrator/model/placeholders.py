"""Placeholders in a plan's strings, for values that are known only inside the allocation."""

import re

from msgspec import Struct

PATTERN = re.compile(r"@\{([a-z_]+)(?::(\d+))?(?::(\d+))?\}")

PUBLIC_PORT = "@{public_port}"
"""8000, unless that port is in use and the plan does not depend on the number."""
LOGS = "@{logs}"
"""The path of the logs directory on the node."""
MODEL = "@{model}"
"""The path of the model directory on the node. For an `hf:` model, the downloaded snapshot."""
SCRATCH = "@{scratch}"
"""A private directory on each node's local disk, emptied for each bring-up and removed at the end."""
SLURM_JOB_ID = "@{slurm_job_id}"
PYTHON = "@{python}"
"""The interpreter on the nodes that has slurmserve installed."""


def format_host(node: int) -> str:
    return f"@{{host:{node}}}"


def format_ip(node: int) -> str:
    return f"@{{ip:{node}}}"


def format_port(node: int, offset: int) -> str:
    """Return the placeholder for the port at `offset` in the range of free ports that is reserved on `node`."""
    return f"@{{port:{node}:{offset}}}"


def format_extra_model(index: int) -> str:
    """Return the placeholder for the snapshot path of `Plan.extra_models[index]`."""
    return f"@{{extra_model:{index}}}"


class PlaceholderValues(Struct, frozen=True, kw_only=True):
    """The values that replace the placeholders."""

    hosts: tuple[str, ...]
    ips: tuple[str, ...]
    first_ports: tuple[int, ...]
    public_port: int
    logs: str
    model: str
    extra_models: tuple[str, ...] = ()
    scratch: str
    slurm_job_id: str
    python: str = "python3"
