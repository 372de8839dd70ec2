"""Errors, clock, polling and status reporting, shared by all of the supervisor's layers."""
