"""The rules that are written in Python. Each module registers its own with `@rule`."""
