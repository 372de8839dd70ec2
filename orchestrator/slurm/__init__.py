"""Slurm's commands and their output, and the container runtimes."""
