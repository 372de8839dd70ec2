"""Lines that the supervisor writes into a step's log."""

SETUP_FINISHED = "slurmserve: setup finished"
"""The step's setup script and preamble have succeeded, so the errors above this line were tolerated."""
