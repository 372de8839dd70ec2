"""The digest of everything that a job reads, which `--resume`, retries and deployment reuse compare."""
