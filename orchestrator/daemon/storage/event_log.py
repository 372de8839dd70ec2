"""A job's `events.jsonl`: the daemon's events and copies of the supervisors' events, numbered in sequence."""

import time
from typing import Any

from orchestrator.host.base import Host
from orchestrator.model.codec import decode_json_lines, encode_json
from orchestrator.model.events import Event
from orchestrator.model.layout import JobDirectory
from orchestrator.model.masking import mask_to_builtins
from orchestrator.model.records import replace
from orchestrator.model.secrets import SecretRedactor


class EventLog:
    """The caller must serialize calls of `write_pending`."""

    def __init__(self, host: Host, directory: JobDirectory) -> None:
        self._host = host
        self._directory = directory
        self._pending_events: list[Event] = []
        self._last_seq: int | None = None
        self._last_copied = (0, 0)
        """The attempt number and the `seq` in that attempt's file of the last event that was copied."""
        self._read_position = (0, 0)
        """The attempt number and the byte offset up to which this process has read that attempt's file."""

    @property
    def is_written(self) -> bool:
        return not self._pending_events

    def add_event(self, kind: str, message: str, *, node: str | None = None, **data: Any) -> None:
        self._pending_events.append(Event(seq=0, time=time.time(), kind=kind, message=message, node=node, data=data))

    async def copy_attempt_events(self, attempt: int) -> bool:
        """Buffer the new events of the supervisor of `attempt`, and return whether there were any."""
        offset = self._read_position[1] if self._read_position[0] == attempt else 0
        try:
            data = await self._host.read_file(self._directory.get_attempt(attempt).events_file, offset=offset)
        except FileNotFoundError:
            return False
        self._read_position = (attempt, offset + data.rfind(b"\n") + 1)
        events = decode_json_lines(data, Event)
        self._pending_events += (replace(e, data={**e.data, "attempt": attempt, "attempt_seq": e.seq}) for e in events)
        return bool(events)

    async def write_pending(self, redactor: SecretRedactor) -> None:
        if not self._pending_events:
            return
        separator = b""
        if self._last_seq is None:
            data = await self._read_file()
            stored = decode_json_lines(data, Event)
            self._last_seq = stored[-1].seq if stored else 0
            self._last_copied = max(filter(None, map(_get_origin, stored)), default=(0, 0))
            separator = b"\n" if data and not data.endswith(b"\n") else b""
        pending_count = len(self._pending_events)
        new_events = [
            e for e in self._pending_events if (origin := _get_origin(e)) is None or origin > self._last_copied
        ]
        lines = [
            encode_json(
                replace(event, seq=seq, message=redactor(event.message), data=mask_to_builtins(event.data, redactor))
            )
            for seq, event in enumerate(new_events, self._last_seq + 1)
        ]
        # An append that fails may be partial, so `_last_seq` is then read from the file again.
        last_seq, self._last_seq = self._last_seq + len(lines), None
        await self._host.append_file(self._directory.events_file, separator + b"".join(lines))
        self._last_seq = last_seq
        del self._pending_events[:pending_count]

    async def read_events(self, after: int) -> list[Event]:
        if self._last_seq is not None and after >= self._last_seq:
            return []
        return [event for event in decode_json_lines(await self._read_file(), Event) if event.seq > after]

    async def _read_file(self) -> bytes:
        try:
            return await self._host.read_file(self._directory.events_file)
        except FileNotFoundError:
            return b""


def _get_origin(event: Event) -> tuple[int, int] | None:
    return (event.data["attempt"], event.data["attempt_seq"]) if "attempt_seq" in event.data else None
