"""Tails the steps' logs for fatal errors, start-up phases and progress."""

import asyncio
import contextlib
import re
from io import FileIO

from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.plan import WORKER_ROLES, Plan
from orchestrator.model.records import replace
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.common.clock import get_loop_time
from orchestrator.supervisor.deployment.step_launcher import StepProcess, has_setup_marker
from orchestrator.supervisor.deployment.step_manager import StepManager
lazy from orchestrator.diagnosis.log_scanner import LogScanner

_POLL_INTERVAL_S = 0.2
# A log that grows by gigabytes must not use up the head node's CPU. The reader lags behind instead.
_MAX_BYTES_PER_POLL = 1 << 20
# The engines log each probe from the supervisor or a router, which must not count as progress.
_PROBE_LINE = re.compile(rb'"GET /\S* HTTP/')
_BATCH_LINE = re.compile(rb"Decode batch|Prefill batch|generation throughput: (?!0\.0 )")


class LogWatcher:
    def __init__(self, plan: Plan, steps: StepManager, rule_dirs: tuple[str, ...]) -> None:
        self.output_at: dict[str, float] = {}
        self.batch_at: dict[str, float] = {}
        """The loop time at which each step last logged that its engine had run a batch."""
        self.compiled_at = 0.0
        """The loop time at which a worker last logged a kernel compilation."""
        self._plan = plan
        self._steps = steps
        self._rule_dirs = rule_dirs
        self._files: dict[str, FileIO] = {}
        """The logs stay open, since each `open` on a shared filesystem is a round trip to its server."""

    async def watch_logs(self) -> None:
        """Run until cancelled. Raise AttemptError at a fatal log line."""
        try:
            await self._scan_logs()
        finally:
            for file in self._files.values():
                file.close()

    def _read_chunk(self, path: str, offset: int) -> bytes:
        """Return the bytes from `offset` on. A read error gives b"", since it is no failure of the step."""
        try:
            if path not in self._files:
                self._files[path] = FileIO(path)
            self._files[path].seek(offset)
            return self._files[path].read(_MAX_BYTES_PER_POLL)
        except OSError:
            with contextlib.suppress(KeyError, OSError):
                self._files.pop(path).close()
            return b""

    async def _scan_logs(self) -> None:
        await asyncio.sleep(_POLL_INTERVAL_S)  # Let the first steps start before the rules load.
        serving = self._plan.serving
        patterns = serving.fatal_log_patterns if serving else ()
        markers = serving.fatal_log_markers if serving else True
        restartable = {name for worker in self._plan.workers if worker.restart for name in worker.steps}
        scanners: dict[str, LogScanner] = {}
        offsets: dict[str, int] = {}
        children: dict[str, StepProcess] = {}
        while True:
            for step in self._steps.list_running():
                status = self._steps.get_status(step.name)
                child = self._steps.processes[step.name]
                if children.get(step.name) is not child:
                    children[step.name], offsets[step.name] = child, child.log_offset
                    setup_count = max(step.tasks, len(step.nodes)) if has_setup_marker(step) else 0
                    scanners[step.name] = LogScanner(patterns, self._rule_dirs, markers, setup_count=setup_count)
                chunk = self._read_chunk(status.log, offsets[step.name])
                if not chunk:
                    continue
                offsets[step.name] += len(chunk)
                self._steps.record_output(step.name, chunk)
                if not all(map(_PROBE_LINE.search, chunk.splitlines())):
                    self.output_at[step.name] = get_loop_time()
                if _BATCH_LINE.search(chunk):
                    self.batch_at[step.name] = get_loop_time()
                compile_line_count = scanners[step.name].compile_line_count
                fatal = scanners[step.name].scan_chunk(chunk)
                if step.role in WORKER_ROLES and scanners[step.name].compile_line_count > compile_line_count:
                    self.compiled_at = get_loop_time()
                if fatal and step.critical and step.lifetime == "service" and step.name not in restartable:
                    self._steps.update_status(step.name, state="failed")
                    cause = replace(fatal, code=CauseCode.FATAL_LOG, file=status.log, time=None)
                    raise AttemptError(replace(cause, node=status.nodes[0], role=step.role, step=step.name))
                phase = scanners[step.name].phase
                if step.role in WORKER_ROLES and status.state == "starting" and phase not in ("", status.phase):
                    self._steps.update_status(step.name, phase=phase)
                    self._steps.status_writer.emit_event(
                        "phase", f"{step.name} is {phase}", step=step.name, phase=phase
                    )
            await asyncio.sleep(_POLL_INTERVAL_S)
