"""Starts, monitors and stops the steps of one deployment."""
