"""Imports a library without loading the optional parts that it imports eagerly."""

import importlib
import sys


def import_with_lazy_dependencies(name: str) -> None:
    """Import the module `name`, making its own imports lazy.

    httpx otherwise loads rich and pygments for its command line, which is half of its import time.
    """
    previous_mode = sys.get_lazy_imports()
    sys.set_lazy_imports("all")
    try:
        importlib.import_module(name)
    finally:
        sys.set_lazy_imports(previous_mode)
