"""The cache of container images and models, which is filled before a job requests GPUs."""
