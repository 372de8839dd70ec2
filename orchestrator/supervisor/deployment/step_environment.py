"""Adjusts a step's variables to its allocation: Slurm's own, proxy exemptions and GPU indices."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from orchestrator.gpu.registry import SLURM_GPU_MASK_VARIABLES, find_vendor_by_mask
from orchestrator.model.plan import Step
from orchestrator.model.records import replace

_PROXY_VARIABLE = re.compile(r"(https?|all|grpc)_proxy", re.IGNORECASE)
_NO_PROXY_VARIABLES = ("no_proxy", "NO_PROXY")
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "0.0.0.0", "::1")
# These describe the batch script's own node or shell.
_BATCH_ONLY_VARIABLES = frozenset(
    (*SLURM_GPU_MASK_VARIABLES, "HOSTNAME", "ENVIRONMENT", "PWD", "SHLVL", "_", "LC_CTYPE")
)
# A remote login node's own shell can set these, and they would rewrite the steps' stdin and stdout.
_STDIO_OPTION = re.compile(r"SLURM_(LABELIO|UNBUFFEREDIO|STD(IN|OUT|ERR)MODE)|SRUN_(INPUT|OUTPUT|ERROR)")


def get_allocation_variables(submitted: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that Slurm and its plug-ins added to or changed in the `submitted` environment."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith("SLURM") or (submitted.get(name) != value and name not in _BATCH_ONLY_VARIABLES)
        if not _STDIO_OPTION.fullmatch(name)
    }


def build_proxy_exemptions(env: Mapping[str, str], addresses: Iterable[str]) -> dict[str, str]:
    """Return `no_proxy` and `NO_PROXY` with loopback and `addresses` added, or {} if `env` sets no proxy."""
    if not any(value and _PROXY_VARIABLE.fullmatch(name) for name, value in env.items()):
        return {}
    existing = [entry for name in _NO_PROXY_VARIABLES for entry in env.get(name, "").replace(",", " ").split()]
    # Most clients accept the wildcard only as the whole value.
    entries = ["*"] if "*" in existing else dict.fromkeys((*existing, *_LOOPBACK_HOSTS, *addresses))
    return dict.fromkeys(_NO_PROXY_VARIABLES, ",".join(entries))


def _format_gpu_mask(gpus: Sequence[int], allocated_ids: Sequence[str]) -> str:
    return ",".join(allocated_ids[gpu] if gpu < len(allocated_ids) else str(gpu) for gpu in gpus)


def select_gpu_mask_by_node(step: Step, variable: str, allocated_ids: Mapping[str, Sequence[str]]) -> Step:
    """Make each task of a step with `uneven_gpus` set `variable` itself, because an `srun` has one environment.

    `allocated_ids` has the GPUs that Slurm allocated on each of the step's nodes, by node name and in their order.
    """
    branches = (
        f"{node}) export {variable}={_format_gpu_mask(gpus, ids)} ;;"
        for (node, ids), gpus in zip(allocated_ids.items(), step.uneven_gpus, strict=True)
    )
    selection = f'case "$SLURMD_NODENAME" in {" ".join(branches)} *) exit 1 ;; esac'
    return replace(step, preamble=(selection, *step.preamble))


def translate_gpu_mask(step: Step, variable: str, allocated_ids: Sequence[str]) -> Step:
    """Replace the plan's GPU indices in `variable` with those of the GPUs that Slurm allocated."""
    if not step.gpus or step.env.get(variable) != ",".join(map(str, step.gpus)):
        return step
    step = replace(step, env=step.env | {variable: _format_gpu_mask(step.gpus, allocated_ids)})
    # ROCm applies one mask to the devices that another has left, so Slurm's would shift the indices.
    others = [name for name in SLURM_GPU_MASK_VARIABLES if name not in step.env]
    vendor = find_vendor_by_mask(variable)
    if others and not (vendor and vendor.ignores_other_masks):
        return replace(step, preamble=(f"unset {' '.join(others)}", *step.preamble))
    return step
