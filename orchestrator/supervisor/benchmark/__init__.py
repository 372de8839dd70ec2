"""Runs a plan's benchmark points against a ready deployment, and validates and records each result."""
