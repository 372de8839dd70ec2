"""Finds hundreds of fixed strings in one pass, at gigabytes a second."""

import contextlib
import sys
import threading
from collections.abc import Collection

import hyperscan


class KeywordMatcher:
    """Letter case is ignored. Threads may share an instance."""

    def __init__(self, words: Collection[bytes]) -> None:
        self._words = sorted(words)
        self._database = hyperscan.Database()
        self._database.compile(
            expressions=self._words, ids=list(range(len(words))), flags=hyperscan.HS_FLAG_CASELESS, literal=True
        )
        # A database has one scratch space, and scanning releases the GIL.
        self._lock = threading.Lock()

    def find_keywords(self, data: bytes, max_count: int = sys.maxsize) -> list[tuple[bytes, int]]:
        """Return the first `max_count` occurrences, each as the keyword and its end offset."""
        hits: list[tuple[bytes, int]] = []
        words = self._words

        def record_hit(index: int, _start: int, end: int, _flags: int, _context: object) -> bool:
            hits.append((words[index], end))
            return len(hits) >= max_count

        with self._lock, contextlib.suppress(hyperscan.ScanTerminated):
            self._database.scan(data, record_hit)
        return hits
