"""Computes a pass's metrics and validity evidence from its request records."""
