"""Filters the environment variables that change the behaviour of Slurm's commands."""

from collections.abc import Mapping

# Each of these filters or reformats a query, or makes scancel prompt or skip jobs.
_QUERY_FILTER_VARIABLES = (
    *(f"SQUEUE_{name}" for name in ("ACCOUNT", "FORMAT", "LICENSES", "NAMES", "PARTITION", "QOS", "USERS")),
    *(f"SCANCEL_{name}" for name in ("ACCOUNT", "BATCH", "INTERACTIVE", "NAME", "PARTITION", "QOS", "STATE")),
    *("SCANCEL_CRON", "SCANCEL_FULL", "SCANCEL_USER", "SCANCEL_WCKEY"),
    *("SQUEUE_FORMAT2", "SQUEUE_PRIORITY", "SQUEUE_STATES", "SINFO_PARTITION"),
    *("SLURM_CLUSTERS", "SLURM_JSON", "SLURM_YAML"),
)
CLEAN_ENV_PREFIX = ("env", *(f"-u{name}" for name in _QUERY_FILTER_VARIABLES), "SLURM_TIME_FORMAT=%s")
"""A command prefix that unsets those variables, and makes Slurm print times as seconds since the epoch."""

# Slurm's commands and plug-ins read these as options, and an enclosing allocation sets them too.
_OPTION_PREFIXES = (
    *("SLURM_", "SLURMD_", "_SLURM_", "SBATCH_", "SRUN_", "SALLOC_", "PYXIS_"),
    *("SQUEUE_", "SCANCEL_", "SCONTROL_", "SINFO_", "SACCT_"),
)
_MPI_RANK_PREFIXES = ("PMI_", "PMIX_")
# These locate the controller, or select the job's account and placement. None changes how a step runs.
_FORWARDED = frozenset(
    (
        *(f"SLURM_{name}" for name in ("CONF", "CONF_SERVER", "JWT", "UMASK", "ACCOUNT", "PARTITION", "QOS")),
        *(f"SBATCH_{name}" for name in ("ACCOUNT", "PARTITION", "QOS", "RESERVATION", "WCKEY")),
        *(f"SBATCH_{name}" for name in ("CONSTRAINT", "EXCLUSIVE", "NETWORK")),
    )
)


def filter_job_environment(env: Mapping[str, str]) -> dict[str, str]:
    """A submitter's variables, without Slurm options and the state of an enclosing allocation.

    `SLURM_LABELIO` would relabel every step's output, `SBATCH_EXPORT` would drop the environment, and an
    enclosing job's variables would make the steps ask for that job's CPUs, memory and nodes.
    """
    prefixes = (*_OPTION_PREFIXES, *(_MPI_RANK_PREFIXES if "SLURM_JOB_ID" in env else ()))
    return {name: value for name, value in env.items() if name in _FORWARDED or not name.startswith(prefixes)}
