"""Runs the jobs of one allocation in turn: restarts, deployment reuse, termination and outcomes."""
