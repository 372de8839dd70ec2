"""Puts the errors of all logs on one timeline, scores them, and selects the root cause."""
