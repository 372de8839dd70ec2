"""Finds the root cause of a failure in logs: `parsing` extracts the errors, and `ranking` selects one."""
