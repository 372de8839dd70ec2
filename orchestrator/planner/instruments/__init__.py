"""What is recorded during every point: GPU power, profiles and server metrics."""
