"""Checks that a deployment computes correctly, by having the model copy words from its prompt."""
