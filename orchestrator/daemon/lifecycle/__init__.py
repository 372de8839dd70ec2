"""Runs one job, from preparation to its outcome and the decision to retry."""
