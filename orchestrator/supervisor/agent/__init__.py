"""The process that inspects, monitors and cleans up one node for the supervisor.

To start quickly, it imports only the standard library and `orchestrator.gpu`.
"""

STEP_VARIABLE = "SLURMSERVE_STEP"
"""Set to `<tag>/<step name>` in the environment of every process that a step starts."""
