"""Jobs in memory. `TrackedJob` is the only class that changes the record of an existing job."""
