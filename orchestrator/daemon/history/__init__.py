"""The result history: one durable file for each run, and a local index that is rebuilt from those files."""
