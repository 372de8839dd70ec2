"""Classifies the errors of Slurm's commands, and supplies a hint for each."""

import re

from orchestrator.host.base import COMMAND_NOT_FOUND, CommandResult
from orchestrator.model.errors import SlurmserveError

NO_SLURM_HINT = (
    "Run this on a login node, set `ssh:` in the cluster, or start a private Slurm with `slurmserve lab up`."
)


class SlurmUnavailableError(SlurmserveError):
    """A query failed or timed out, so the state is unknown."""

    code = "slurm_unavailable"


class SubmitRefusedError(SlurmserveError):
    """No job was created, and the same request would be rejected again."""

    code = "submit_refused"


class SubmitLimitError(SlurmserveError):
    """No job was created, because a submit limit was reached. A later retry may succeed."""

    code = "submit_limit"


class SubmitUnknownError(SlurmserveError):
    """A job may or may not have been created. Search for its tag before submitting again."""

    code = "submit_unknown"


_NO_CONFIGURATION = "this machine has no Slurm configuration"
_COMMUNICATION_FAILURE = (
    r"Socket timed out|Unable to contact slurm controller|Zero Bytes were transmitted|standby mode"
    r"|Connection (refused|reset|timed out)|Transport endpoint is not connected|Unexpected message received"
    r"|Communication connection failure|Message (send|receive) failure|[Rr]ate limit exceeded"
    r"|Communication shutdown failure|Unexpected missing socket|Connection (rejected by handler|forced closed)"
)
_SUBMIT_LIMIT = (
    r"(Max|Grp)SubmitJob|job queue full|temporarily unable to accept job|Resource temporarily unavailable"
    r"|MaxJobCount limit reached|System submissions disabled"
)
_HINTS_BY_PATTERN = {
    r"[Ii]nvalid partition|No partition specified": "Set slurm.partition, or the cluster's "
    "default_partition, to one that `sinfo` lists.",
    r"Invalid account": "Set slurm.account, or the cluster's default_account, to one that "
    "`sacctmgr show associations user=$USER` lists for this partition.",
    r"Invalid qos": "Set sbatch_directives.qos to one that `sacctmgr show associations user=$USER` lists.",
    r"unrecognized option '--segment": "Set use_segment_sbatch_directive: false in the cluster.",
    r"unrecognized option|is ambiguous|requires an argument|allow an argument": "Correct or remove that key "
    "of sbatch_directives; `man sbatch` lists the options of this Slurm.",
    r"Invalid generic resource": "This Slurm does not count GPUs that way. Set use_gpus_per_node_directive: "
    "false in the cluster.",
    r"time limit is invalid|Invalid --time|WallDuration": "Set slurm.time_limit, as HH:MM:SS, within the "
    "limit of the partition and the QOS.",
    r"Node count specification invalid|More processors requested|MaxNodePerJob": "The job needs more nodes "
    "than it may have in this partition. Use fewer workers, or another partition.",
    r"node configuration is not available|can ?not be satisfied": "The partition has too few nodes with that "
    "many GPUs, CPUs or that much memory. Compare gpus_per_node and sbatch_directives with `sinfo -N -l`.",
    r"Invalid node name": "Remove the unknown node from exclude_nodes or sbatch_directives.",
    r"Invalid feature": "Set sbatch_directives.constraint to features that `sinfo -o %f` lists.",
    r"reservation": "Set sbatch_directives.reservation to one that `scontrol show reservation` lists.",
    f"{_NO_CONFIGURATION}|Unable to process configuration file|cannot stat file": NO_SLURM_HINT,
    r"[Mm]unge|authentication": "Slurm could not authenticate you here. Check that munged runs.",
}


def get_error_message(result: CommandResult) -> str:
    """Return the stderr of a failed command as one line."""
    if "Could not establish a configuration source" in result.stderr:
        return _NO_CONFIGURATION
    lines = (re.sub(r"^(\w+: )?(error: |fatal: )?", "", line) for line in result.stderr.splitlines())
    distinct_lines = dict.fromkeys(line for line in lines if line and not line.startswith('Try "'))
    return "; ".join(distinct_lines) or f"exit status {result.status}"


def find_hint(message: str) -> str:
    return next((hint for pattern, hint in _HINTS_BY_PATTERN.items() if re.search(pattern, message)), "")


def build_submit_error(result: CommandResult) -> SlurmserveError:
    if result.status == COMMAND_NOT_FOUND:
        return SubmitRefusedError(f"sbatch cannot run: {result.stderr.strip()}", hint=NO_SLURM_HINT)
    message = get_error_message(result)
    # After status 0 without a job id, or termination by a signal, the controller may have accepted the job.
    if result.status <= 0 or re.search(_COMMUNICATION_FAILURE, message):
        return SubmitUnknownError(f"sbatch got no response: {message}")
    if re.search(_SUBMIT_LIMIT, message):
        return SubmitLimitError(f"Slurm's submit limit is reached: {message}")
    return SubmitRefusedError(f"Slurm refused the job: {message}", hint=find_hint(message))
