"""Parses, validates and writes benchmark results. The supervisor, the load generator and the CLI share it."""
