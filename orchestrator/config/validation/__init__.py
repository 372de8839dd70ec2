"""Validation of recipes and cluster files: types, rules between keys, and keys that have no effect."""
