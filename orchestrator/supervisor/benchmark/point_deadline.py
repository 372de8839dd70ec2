"""Enforces `policy.point_deadline_s` and the step's timeout on one point."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.plan import BenchmarkPoint
from orchestrator.model.policy import JobPolicy
from orchestrator.supervisor.common.attempt_error import AttemptError


@asynccontextmanager
async def enforce_deadline(point: BenchmarkPoint, policy: JobPolicy) -> AsyncIterator[None]:
    limits = [limit for limit in (policy.point_deadline_s, point.step and point.step.timeout_s) if limit]
    timeout = asyncio.timeout(min(limits, default=None))
    try:
        async with timeout:
            yield
    except TimeoutError:
        if not timeout.expired():
            raise
        raise AttemptError(
            Cause(
                code=CauseCode.POINT_DEADLINE,
                cause=f"point {point.name} did not finish within {min(limits):g} s",
                advice="Raise policy.point_deadline_s, or make the point smaller.",
                family="configuration",
            )
        ) from None
