"""Decides how many sender processes a pass needs, from its streams and from the CPU time of earlier passes."""

import math
import os
import resource

# An engine sends one step's tokens to all streams at once, and a process reads them one after another.
_STREAMS_PER_PROCESS = 256
_MAX_PROCESSES_BY_STREAMS = 32
# This leaves room for the next point, which commonly has twice the concurrency.
_TARGET_CPU_SHARE = 0.4
# Below the share at which `validate_run` rejects a point, so that such a point is first sent with more processes.
_SATURATED_CPU_SHARE = 0.8
# A shorter interval is dominated by opening the connections.
_MIN_SAMPLE_S = 1.0


class SenderScaler:
    def __init__(self) -> None:
        self._core_count = len(os.sched_getaffinity(0))
        self._count_by_load = 1

    def get_process_count(self, concurrency: int) -> int:
        by_streams = min(math.ceil(concurrency / _STREAMS_PER_PROCESS), _MAX_PROCESSES_BY_STREAMS)
        # A finished connection stays open until the server closes it, so 20% of the descriptors are reserved.
        by_files = math.ceil(concurrency / int(0.8 * resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        return max(min(max(by_streams, self._count_by_load), self._core_count, concurrency), by_files)

    def record_load(self, *, concurrency: int, process_count: int, cpu_s: float, elapsed_s: float) -> bool:
        """Record that one of a pass's `process_count` senders used `cpu_s` in the pass's first `elapsed_s`.

        Return whether that sender is saturated and the next pass at `concurrency` gets more processes.
        """
        if elapsed_s < _MIN_SAMPLE_S:
            return False
        cpu_share = cpu_s / elapsed_s
        self._count_by_load = max(self._count_by_load, math.ceil(process_count * cpu_share / _TARGET_CPU_SHARE))
        return cpu_share >= _SATURATED_CPU_SHARE and self.get_process_count(concurrency) > process_count
