"""Where jobs publish their changes, for API clients that wait and for the dispatcher."""

import asyncio
import time

from orchestrator.daemon.storage.job_record import JobRecord
from orchestrator.daemon.tasks import wait_for_event


class ChangeTracker[JobT]:
    def __init__(self) -> None:
        self.revision = time.time_ns() // 1000
        """Increases with every change of any job, also across restarts."""
        self.active_jobs: dict[str, JobT] = {}
        """The jobs that have not ended, or that have unsaved changes or pending webhooks."""
        self.changes: asyncio.Queue[tuple[JobT, JobRecord]] = asyncio.Queue()
        """Each change that has to be saved, with the record that it produced. The dispatcher consumes it."""
        self._revision_event = asyncio.Event()

    def publish_change(self, job: JobT, record: JobRecord) -> None:
        self.active_jobs[record.job] = job
        self.changes.put_nowait((job, record))

    def advance_revision(self) -> int:
        self.revision = max(self.revision + 1, time.time_ns() // 1000)
        self._revision_event.set()
        self._revision_event = asyncio.Event()
        return self.revision

    async def wait_for_next_revision(self, timeout_s: float) -> None:
        await wait_for_event(self._revision_event, timeout_s)
