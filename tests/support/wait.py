"""Waiting on a condition. The deadlines are generous, since they cost nothing unless a test fails."""

import asyncio
import inspect
import time


def wait_until(condition, *, timeout_s=90, interval_s=0.05, description=None):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, _describe_timeout(condition, timeout_s, description)
        time.sleep(interval_s)
    return value


async def wait_until_async(condition, *, timeout_s=90, interval_s=0.05, description=None):
    """`until` for async tests. The condition may return an awaitable."""
    deadline = time.monotonic() + timeout_s
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, _describe_timeout(condition, timeout_s, description)
        await asyncio.sleep(interval_s)


def _describe_timeout(condition, timeout_s, description):
    return f"waited {timeout_s} s for {description or inspect.getsource(condition).strip()}"
