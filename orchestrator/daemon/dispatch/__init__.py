"""Starts job runners, adopts the jobs of an earlier daemon, and completes inactive jobs."""
