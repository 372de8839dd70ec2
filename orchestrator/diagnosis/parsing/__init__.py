"""Parses one log into a summary of its errors and its progress."""
