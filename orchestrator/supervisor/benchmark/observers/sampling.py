"""What the samplers share: a periodic reading of each node, and CSV files that grow in batches."""

import asyncio
import contextlib
import csv
import math
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from pathlib import Path

_SAVE_INTERVAL_S = 5.0


class SampleFile:
    """The file is created with its first row. A restarted deployment appends to it."""

    def __init__(self, path: Path, header: Sequence[str]) -> None:
        self.path = path
        self._header = header
        self._unsaved_rows: deque[Sequence[object]] = deque()
        self._lock = threading.Lock()

    def add_row(self, *values: object) -> None:
        """None is written as an empty cell."""
        self._unsaved_rows.append(values)

    def save_rows(self) -> None:
        with self._lock:
            if self._unsaved_rows:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with self.path.open("a", newline="") as file:
                    rows = [self._unsaved_rows.popleft() for _ in range(len(self._unsaved_rows))]
                    csv.writer(file, lineterminator="\n").writerows(rows if file.tell() else [self._header, *rows])


class NodePoller:
    """Calls `sample_node(node, timestamp, sequence)` for each node in a task of its own, so a slow one delays no other.

    The timestamp is the supervisor's time at the request, since a device reports its recent average. A node's polling
    ends when the call returns False.
    """

    def __init__(
        self, nodes: Iterable[int], interval_s: float, sample_node: Callable[[int, float, int], Awaitable[bool]]
    ) -> None:
        self.scrape_count = 0
        self.max_scrape_s = 0.0
        self._interval_s, self._sample_node = interval_s, sample_node
        self._requested_at = dict.fromkeys(nodes, 0.0)
        self._wakeup_events = {node: asyncio.Event() for node in self._requested_at}
        self._scrape_completed = asyncio.Condition()

    def request_samples(self) -> None:
        """Wake all tasks for an immediate sample."""
        for event in self._wakeup_events.values():
            event.set()

    async def wait_until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        """Wait up to `timeout_s` for `condition`, which is evaluated after each scrape."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s), self._scrape_completed:
                await self._scrape_completed.wait_for(condition)

    async def wait_for_scrapes(self, since: float, timeout_s: float) -> None:
        """Wait up to `timeout_s` until every node has completed or failed a scrape started after `since`."""
        await self.wait_until(lambda: min(self._requested_at.values(), default=since) >= since, timeout_s)

    @contextlib.asynccontextmanager
    async def poll_nodes(self, *files: SampleFile) -> AsyncIterator[None]:
        """Poll during the block, and save `files` periodically and at its end."""

        def save_files() -> None:
            for file in files:
                file.save_rows()

        async def save_periodically() -> None:
            while True:
                await asyncio.sleep(_SAVE_INTERVAL_S)
                # A write to a shared filesystem may block for longer than the permitted gap between samples.
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(save_files)

        tasks = [asyncio.create_task(work) for work in (save_periodically(), *map(self._poll_node, self._requested_at))]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            save_files()

    async def _poll_node(self, node: int) -> None:
        sequence, is_polled = self.scrape_count, True
        while is_polled:
            self._wakeup_events[node].clear()
            requested_at = time.time()
            is_polled = await self._sample_node(node, requested_at, sequence)
            elapsed_s, sequence = time.time() - requested_at, sequence + 1
            self.scrape_count = max(self.scrape_count, sequence)
            self.max_scrape_s = max(self.max_scrape_s, elapsed_s)
            self._requested_at[node] = requested_at if is_polled else math.inf
            async with self._scrape_completed:
                self._scrape_completed.notify_all()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._interval_s - elapsed_s):
                    await self._wakeup_events[node].wait()
