"""Detects a benchmark command that hangs with no request in flight, which the stall watchdog cannot see."""

import asyncio
import contextlib
import os

from orchestrator.model.cause_codes import CauseCode
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.common.clock import get_loop_time
from orchestrator.supervisor.deployment.health_monitor import HealthMonitor
from orchestrator.supervisor.deployment.metrics_scraper import MetricsScraper
from orchestrator.supervisor.deployment.step_manager import StepManager

_MAX_POLL_INTERVAL_S = 60.0


async def watch_commands(steps: StepManager, health: HealthMonitor, metrics: MetricsScraper, silence_s: float) -> None:
    """Run until cancelled. Raise AttemptError if a point's command shows no activity for `silence_s`."""
    previous: object = None
    active_at = get_loop_time()
    while True:
        await asyncio.sleep(min(silence_s / 5, _MAX_POLL_INTERVAL_S))
        current = steps.status_writer.status.current
        # The load generator has timeouts of its own.
        command = next((step for step in steps.client_steps if step.name != "client"), None)
        if current is None or command is None:
            previous = None
            continue
        status, log_size = steps.get_status(command.name), None
        with contextlib.suppress(OSError):
            log_size = os.path.getsize(status.log)
        (in_flight, tokens), work = await asyncio.gather(metrics.read_frontend_activity(), metrics.read_work_total())
        observed = (
            status.started_at,
            log_size,
            tokens,
            work,
            health.get_last_progress_time([command.name], include_cpu=True),
        )
        if in_flight or observed != previous:
            previous, active_at = observed, get_loop_time()
        elif get_loop_time() - active_at >= silence_s:
            message = f"has not logged, computed, read or sent a request for {silence_s:g} s"
            advice = f"Read {command.log}. policy.silence_s sets the limit."
            raise AttemptError(steps.build_cause(command.name, CauseCode.STALLED, message, advice))
