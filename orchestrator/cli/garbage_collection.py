"""Garbage collector settings for short commands."""

import contextlib
import gc
from collections.abc import Iterator

_COLLECTION_THRESHOLD = 200_000


@contextlib.contextmanager
def defer_garbage_collection() -> Iterator[None]:
    """Collect rarely. Imports allocate many objects and free none, and scanning them is 10% of a short run."""
    gc.set_threshold(_COLLECTION_THRESHOLD)
    try:
        yield
    finally:
        # Also exclude them from the collection at interpreter exit.
        gc.freeze()
