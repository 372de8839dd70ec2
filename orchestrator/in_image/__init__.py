"""Scripts that run inside a user's image, on that image's Python.

Each is self-contained: it runs on Python 3.10 and newer, and imports nothing from this package.
"""
