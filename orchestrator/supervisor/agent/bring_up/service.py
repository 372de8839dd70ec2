"""The agent's methods that prefetch weights and manage compile caches."""

import shutil
import threading
from typing import Any

lazy from orchestrator.supervisor.agent.bring_up.cache_snapshots import WorkingCopy
lazy from orchestrator.supervisor.agent.bring_up.weight_reader import WeightReader

# A thread that is blocked on a filesystem starts no further read, so waiting longer gains nothing.
_STOP_TIMEOUT_S = 2.0


class BringUpService:
    def __init__(self) -> None:
        self._prefetch: tuple[WeightReader, threading.Thread] | None = None
        self._working_copies: dict[str, WorkingCopy] = {}

    def start_prefetch(self, sources: list[dict[str, Any]], reserved_bytes: int, thread_count: int) -> bool:
        self.poll_prefetch(stop=True)
        reader = WeightReader(sources, reserved_bytes, thread_count)
        thread = threading.Thread(target=reader.run, daemon=True)
        thread.start()
        self._prefetch = reader, thread
        return True

    def poll_prefetch(self, stop: bool) -> dict[str, Any] | None:
        if not self._prefetch:
            return None
        reader, thread = self._prefetch
        if stop:
            reader.stop()
            thread.join(_STOP_TIMEOUT_S)
        return reader.get_status()

    def restore_cache(self, directory: str, store: str, name: str, is_cold: bool) -> dict[str, Any]:
        """Replace an earlier bring-up's working copies, in which a killed compiler may have left partial files."""
        working_copy = WorkingCopy(directory, store, name)
        for key, earlier in list(self._working_copies.items()):
            if earlier.directory.parent != working_copy.directory.parent:
                self._working_copies.pop(key, None)
                shutil.rmtree(earlier.directory, ignore_errors=True)
        self._working_copies[directory] = working_copy
        try:
            return working_copy.restore_snapshot(is_cold=is_cold)
        except OSError as error:
            return {"state": "off", "reason": str(error)}

    def publish_cache(self, directory: str, description: dict[str, str], suspect_names: list[str]) -> dict[str, Any]:
        try:
            return {"new_files": self._working_copies[directory].publish_snapshot(description, suspect_names)}
        except OSError as error:
            return {"reason": f"it was not saved: {error}"}
