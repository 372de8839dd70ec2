"""Starts the workers' profilers before the first request, and waits for their files after the last."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx

from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.instruments import ProfileCapture, ProfilingSpec
from orchestrator.results.validation import ValidationResult
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.benchmark.observers.base import MeasurementWindow, PointObserver, WindowObservation
from orchestrator.supervisor.common.attempt_error import AttemptError

# An engine responds to `stop_profile` only after it has written its trace.
_REQUEST_TIMEOUT_S = 600.0
_POLL_INTERVAL_S = 1.0


class _ProfilerRequestError(Exception):
    """A worker did not accept a profiler request."""


class _ProfilerObserver(PointObserver):
    def __init__(self, profiler_type: str) -> None:
        self._note = f"the workers ran under the {profiler_type} profiler, which slows them"

    async def get_observation(self, window: MeasurementWindow) -> WindowObservation:
        return WindowObservation(validation=ValidationResult(notes=(self._note,)))


async def _send_profiler_request(context: BenchmarkContext, capture: ProfileCapture, action: str, body: object) -> None:
    """POST `action` to the first of `capture.urls` that has the route. Raise _ProfilerRequestError on failure."""
    for base in capture.urls:
        url = f"{base}/{action}"
        try:
            reply = await context.get_http_client(url).post(url, json=body, timeout=_REQUEST_TIMEOUT_S)
        except httpx.HTTPError as error:
            raise _ProfilerRequestError(f"{url} failed: {error!r}") from error
        # Dynamo forwards an engine's error with status 200.
        if reply.is_success and '"status":"error"' not in reply.text.replace(" ", ""):
            return
        if reply.status_code != httpx.codes.NOT_FOUND or base == capture.urls[-1]:
            raise _ProfilerRequestError(f"{url} answered HTTP {reply.status_code}: {reply.text[:200]}")


async def _start_profiler(context: BenchmarkContext, capture: ProfileCapture) -> None:
    try:
        await _send_profiler_request(context, capture, "start_profile", capture.body)
    except _ProfilerRequestError as error:
        message = f"The profiler of {capture.step} did not start: {error}"
        advice = "Read that worker's log. `profiling.type: nsys-time` needs no support from the engine."
        cause = Cause(code=CauseCode.PROFILER, cause=message, advice=advice, family="configuration")
        raise AttemptError(cause) from None


async def _stop_profiler(context: BenchmarkContext, capture: ProfileCapture) -> None:
    # An engine that has passed its last profiled step has already stopped, and returns an error.
    with contextlib.suppress(_ProfilerRequestError):
        await _send_profiler_request(context, capture, "stop_profile", {})


async def _wait_for_profiles(context: BenchmarkContext, profiling: ProfilingSpec) -> None:
    """Wait until the profile files stop growing, because teardown would kill a profiler that is still writing."""
    patterns = list(dict.fromkeys(capture.files for capture in profiling.captures if capture.files))

    def get_sizes() -> list[int]:
        return [sum(path.stat().st_size for path in context.log_directory.glob(each)) for each in patterns]

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(profiling.report_timeout_s):
            previous, current = None, get_sizes()
            while not all(current) or current != previous:
                await asyncio.sleep(_POLL_INTERVAL_S)
                previous, current = current, get_sizes()
    for pattern in (each for each, size in zip(patterns, get_sizes(), strict=True) if not size):
        context.emit_event(
            "warning", f"No profile was written to {pattern}. The traffic may have ended before its range."
        )


@asynccontextmanager
async def open_observer(context: BenchmarkContext) -> AsyncIterator[PointObserver | None]:
    profiling = context.plan.benchmark.instruments.profiling
    if profiling is None:
        yield None
        return
    starts = (_start_profiler(context, capture) for capture in profiling.captures)
    # Every request completes first, so that the failure that is reported does not depend on timing.
    for error in await asyncio.gather(*starts, return_exceptions=True):
        if error:
            raise error
    yield _ProfilerObserver(profiling.type)
    await asyncio.gather(*(_stop_profiler(context, capture) for capture in profiling.captures))
    await _wait_for_profiles(context, profiling)
