"""Formats jobs, plans, results and causes for a terminal."""
