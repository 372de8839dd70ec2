"""Shortens a bring-up on one node: weight prefetching and compile caches."""
