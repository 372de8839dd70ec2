"""Runs a custom benchmark's `prepare_command` while the deployment comes up."""

import time

from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.plan import Step
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.common.attempt_error import AttemptError


async def run_prepare_command(context: BenchmarkContext, step: Step) -> None:
    """Raise AttemptError if it fails, so that the job ends without waiting for the weights."""
    started_at = time.monotonic()
    async with context.open_step(step) as process:
        exit_status = await process.wait()
    if exit_status:
        raise AttemptError(
            Cause(
                code=CauseCode.STEP_EXITED,
                cause=f"benchmark.prepare_command exited with status {exit_status}.",
                advice=f"Read {step.log}.",
                step=step.name,
                role=step.role,
                node=context.hosts[step.nodes[0]],
                file=str(context.log_directory / step.log),
            )
        )
    context.emit_event("prepared", f"benchmark.prepare_command finished in {time.monotonic() - started_at:.0f} s")
