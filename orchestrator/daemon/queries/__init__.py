"""Answers read requests: views, logs, estimates and damaged files."""
