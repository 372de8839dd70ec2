"""Errors in a load that are detected before any request is sent."""

from orchestrator.model.errors import SlurmserveError


class WorkloadError(SlurmserveError):
    """The prompts cannot be generated from the given tokenizer, data set or lengths."""

    code = "workload"
