"""What the daemon stores: job directories, the SQLite index, locks and the node quarantine."""
