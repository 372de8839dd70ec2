"""slurmserve: benchmark disaggregated LLM serving on Slurm."""

__version__ = "0.2.0"
