"""Decides which queued jobs may start, and tracks their Slurm allocations."""
