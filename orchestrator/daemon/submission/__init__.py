"""Turns a submission into queued jobs."""
