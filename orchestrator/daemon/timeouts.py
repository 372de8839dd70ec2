"""How long the daemon waits for Slurm and for supervisors."""

from msgspec import Struct


class DaemonTimeouts(Struct, frozen=True, kw_only=True):
    late_submission_s: float = 15.0
    """How long after an `sbatch` timeout the job may still appear in Slurm."""
    submit_limit_pause_s: float = 30.0
    """How long submissions pause after Slurm rejects one because of a submit limit."""
    stop_grace_s: float = 5.0
    """How long a supervisor has to act on the cancel marker before `scancel`."""
    cancel_without_slurm_s: float = 15.0
    """How long a cancellation waits for confirmation while Slurm is unreachable."""
    supervisor_silence_s: float = 150.0
    """How long a report may stay unchanged. It is written every 10 s, and NFS may cache it for a minute."""
    staging_poll_s: float = 5.0
    """How long a job from an earlier release waits between checks for this release's staged environment."""
