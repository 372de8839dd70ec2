"""Resolves a recipe and a cluster to a plan, without I/O. The entry point is `build_plan`."""
