"""Helpers for the daemon's asyncio tasks."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any


class BackgroundTaskSet:
    """Owns tasks until they finish. Unlike in a `TaskGroup`, a task that fails does not cancel the others."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def create_task[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def cancel_all(self) -> None:
        """Cancel and await every task, including those that are created during the cancellation."""
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await asyncio.sleep(0)


async def wait_for_event(event: asyncio.Event, timeout_s: float | None) -> None:
    """Return when `event` is set or after `timeout_s`, whichever comes first."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
