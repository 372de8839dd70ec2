"""Loads runs from jobs, job directories and result files, so that each source gives the same points."""
