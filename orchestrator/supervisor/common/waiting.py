"""Waits for the first of several futures, or polls a condition for which there is no event."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from orchestrator.model.backoff import Backoff

# Each delay is a twentieth of the sum of the earlier ones, within 0.02 to 1 s, so polling adds at most 5%.
_POLL_BACKOFF = Backoff(*[0.02] * 21, factor=1.05, max_s=1)


async def wait_for_first(*futures: asyncio.Future[Any], timeout_s: float | None = None) -> None:
    """Return when any of `futures` is done, or after `timeout_s`. None of them is cancelled."""
    await asyncio.wait(futures, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)


async def poll_until(condition: Callable[[], Awaitable[bool]]) -> None:
    """Call `condition` until it returns True.

    Its own duration does not lengthen the delays: a request that blocks while an engine loads may fail just as the
    engine becomes ready.
    """
    delays = iter(_POLL_BACKOFF)
    while not await condition():
        await asyncio.sleep(next(delays))
