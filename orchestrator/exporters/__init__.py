"""The exporters and the trace collector that run as a job's steps, so that a node needs no other program for them."""
