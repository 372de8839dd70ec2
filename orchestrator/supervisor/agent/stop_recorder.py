"""Records when a step's processes were stopped, by a signal or by a debugger."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from orchestrator.supervisor.agent.process_tracker import is_stopped, read_state

SAMPLE_INTERVAL_S = 0.1
"""Linux does not count a process's past stops, so a stop shorter than this interval may be missed."""
# Tracers stop a running process for microseconds at a time.
_MIN_TRACE_STOP_S = 0.5
_MIN_AGENT_STOP_S = 1.0


@dataclass
class _StopInterval:
    first_seen_at: float
    last_seen_at: float


class StopRecorder:
    """Keeps the latest stop interval of each step."""

    def __init__(self) -> None:
        self._ongoing: dict[int, _StopInterval] = {}
        self._latest: dict[str, _StopInterval] = {}
        self._sampled_at = time.monotonic()
        self._last_gap: _StopInterval | None = None
        self._continued_at = float("-inf")

    def record_continue_signal(self) -> None:
        self._continued_at = time.monotonic()

    def sample_states(self, processes: Iterable[tuple[int, str]]) -> None:
        """Read the state of each of `processes`, which are (pid, step name) pairs."""
        now, still_ongoing = time.monotonic(), {}
        if now - self._sampled_at >= _MIN_AGENT_STOP_S:
            self._last_gap = _StopInterval(self._sampled_at, now)
        self._sampled_at = now
        # A gap alone may be CPU starvation. With SIGCONT, the agent was stopped along with the steps.
        gap = self._last_gap
        agent_stop = gap if gap and abs(self._continued_at - gap.last_seen_at) < _MIN_AGENT_STOP_S else None
        for pid, step in processes:
            state = read_state(pid)
            if state == "t" or is_stopped(pid, state):
                stop = still_ongoing[pid] = self._ongoing.get(pid) or _StopInterval(now, now)
                stop.last_seen_at = now
                if state != "t" or now - stop.first_seen_at >= _MIN_TRACE_STOP_S:
                    self._latest[step] = stop
            elif agent_stop:
                self._latest[step] = agent_stop
        self._ongoing = still_ongoing

    def get_latest_stops(self) -> dict[str, dict[str, float]]:
        """Return each step's latest stop. It has an age and no timestamp, so the nodes' clocks need not agree."""
        now = time.monotonic()
        return {
            step: {
                "age_s": now - stop.last_seen_at,
                "duration_s": stop.last_seen_at - stop.first_seen_at + SAMPLE_INTERVAL_S,
            }
            for step, stop in self._latest.copy().items()
        }
