"""Writes an attempt's status file and event log, which are the daemon's only source on the supervisor."""

import asyncio
import contextlib
import time
from pathlib import Path
from typing import Any, Literal

from orchestrator.host.files import replace_file
from orchestrator.model.attempt import AttemptOutcome, AttemptStatus, PointProgress, Span, StepStatus
from orchestrator.model.backoff import Backoff
from orchestrator.model.codec import encode_json
from orchestrator.model.events import Event
from orchestrator.model.layout import AttemptDirectory
from orchestrator.model.masking import mask_to_builtins
from orchestrator.model.records import replace
from orchestrator.model.results import PointResult, merge_results
from orchestrator.model.secrets import SecretRedactor
from orchestrator.model.stored_paths import encode_attempt_status
from orchestrator.supervisor.common.attempt_error import DISK_FULL_ERRNOS
from orchestrator.supervisor.common.logger import get_logger

_DEBOUNCE_S = 0.1
# The daemon considers the supervisor frozen when the status file stops being updated.
_HEARTBEAT_INTERVAL_S = 10.0
_RESERVE_BYTES = 1 << 20
# Writes to a shared filesystem fail for a while during a failover of its server.
_MAX_OUTAGE_S = 120.0
_FINAL_SAVE_BACKOFF = Backoff(1, 4, 10)
_SPAN_KINDS_BY_STAGE: dict[str, Literal["warm-up", "measuring"]] = {"warm-up": "warm-up", "measuring": "measuring"}


class StatusWriter:
    """A failed write never raises, because teardown must continue. A permanent one sets `write_error`."""

    def __init__(
        self, directory: AttemptDirectory, status: AttemptStatus, redact: SecretRedactor, echo_path: Path | None
    ) -> None:
        self.status = status
        self.write_error: OSError | None = None
        self.steps: dict[str, StepStatus] = {}
        self._directory = directory
        self._redact = redact
        self._echo_path = echo_path
        self._seq = 0
        self._failing_since: float | None = None
        self._provisional_spans: list[Span] = []
        """The current point's spans so far. They are published until its exact spans replace them at its end."""
        self._debounce_timer: asyncio.TimerHandle | None = None
        # This file is deleted when the disk is full, so that the outcome and finished points can still be
        # saved.
        self._reserve_path = directory.path / ".reserve"
        with contextlib.suppress(OSError):
            self._reserve_path.write_bytes(bytes(_RESERVE_BYTES))
        self._heartbeat_timer: asyncio.TimerHandle | None = None
        self._save_status()

    def emit_event(
        self, kind: str, message: str, *, step: str | None = None, node: str | None = None, **data: Any
    ) -> None:
        self._seq += 1
        message = self._redact(message)
        event = Event(
            seq=self._seq,
            time=time.time(),
            kind=kind,
            message=message,
            step=step,
            node=node,
            data=mask_to_builtins(data, self._redact),
        )
        self._append_text(self._directory.events_file, encode_json(event).decode())
        if self._echo_path:
            self._append_text(self._echo_path, f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n")

    def emit_warning(self, message: str, **data: Any) -> None:
        self.emit_event("warning", message, **data)

    def echo_output(self, text: str) -> None:
        """Copy a command's output into the job's own log."""
        self._append_text(self._echo_path or self._directory.supervisor_log, self._redact(text))

    def update_status(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        self._debounce_timer = self._debounce_timer or asyncio.get_running_loop().call_later(
            _DEBOUNCE_S, self._save_status
        )

    def set_progress(self, current: PointProgress | None) -> None:
        previous, now = self.status.current, time.time()
        if current is None:
            self._keep_provisional_spans(now)
        elif previous is None or (previous.point, previous.stage) != (current.point, current.stage):
            self._provisional_spans = [replace(span, end=span.end or now) for span in self._provisional_spans]
            if kind := _SPAN_KINDS_BY_STAGE.get(current.stage):
                self._provisional_spans.append(Span(kind=kind, start=now))
        self.update_status(current=current)

    def set_step(self, status: StepStatus) -> None:
        self.steps[status.name] = status
        self.update_status()

    def record_results(self, *results: PointResult) -> None:
        """Save `results` immediately. They replace all earlier results of the same planned point."""
        redacted = [replace(result, reasons=tuple(map(self._redact, result.reasons))) for result in results]
        self.update_status(points=merge_results(self.status.points, redacted))
        for result in results:
            # A large point is summarised while the next one runs, so `result` may not be the current point's.
            if self.status.current and self.status.current.point == result.planned_name:
                self.set_progress(None)
            throughput = result.metrics.get("output_throughput")
            detail = "; ".join(result.reasons) or (f"{throughput:,.0f} output tokens/s" if throughput else "")
            message = f"Point {result.point} is {result.verdict}{detail and f': {detail}'}"
            self.emit_event("point", message, point=result.point)
        self._save_status()

    def add_span(self, span: Span) -> None:
        self._provisional_spans = []
        self.update_status(spans=(*self.status.spans, span))

    def begin_span(self, kind: Literal["bring-up", "serving", "teardown"], start: float) -> None:
        self.end_span()
        self.add_span(Span(kind=kind, start=start))

    def end_span(self) -> None:
        now = time.time()
        self._keep_provisional_spans(now)
        self.update_status(spans=tuple(replace(span, end=span.end or now) for span in self.status.spans))

    def record_outcome(self, outcome: AttemptOutcome) -> None:
        with contextlib.suppress(OSError):
            self._reserve_path.unlink()
        self.end_span()
        self.set_progress(None)
        if cause := outcome.cause:
            text_fields = {"cause": cause.cause, "advice": cause.advice, "text": cause.text}
            effects, candidates = (
                tuple(replace(quote, text=self._redact(quote.text)) for quote in quotes)
                for quotes in (cause.effects, cause.candidates)
            )
            cause = replace(cause, effects=effects, candidates=candidates)
            outcome = replace(outcome, cause=replace(cause, **mask_to_builtins(text_fields, self._redact)))
        detail = f": {outcome.cause.cause}" if outcome.cause else ""
        self.emit_event("ended", f"The attempt has ended as {outcome.state}{detail}", state=outcome.state)
        self.update_status(phase="ended", outcome=outcome, waiting_for=(), endpoint=None)
        self._save_status()
        for delay_s in _FINAL_SAVE_BACKOFF:
            if self._failing_since is not None and self.write_error is None:
                time.sleep(delay_s)
                self._save_status()

    def _keep_provisional_spans(self, now: float) -> None:
        """An interrupted point gets no exact spans, so its provisional ones end at `now` and become final."""
        spans = [replace(span, end=span.end or now) for span in self._provisional_spans]
        self._provisional_spans = []
        self.status = replace(self.status, spans=(*self.status.spans, *spans))

    def _save_status(self) -> None:
        for timer in filter(None, (self._debounce_timer, self._heartbeat_timer)):
            timer.cancel()
        self._debounce_timer = None
        if self.status.outcome is None:
            self._heartbeat_timer = asyncio.get_running_loop().call_later(_HEARTBEAT_INTERVAL_S, self._save_status)
        self.status = replace(self.status, steps=tuple(self.steps.values()), updated_at=time.time())
        published = replace(
            self.status,
            spans=(*self.status.spans, *self._provisional_spans),
            waiting_for=tuple(map(self._redact, self.status.waiting_for)),
        )
        try:
            replace_file(self._directory.status_file, encode_attempt_status(published, self._directory))
        except OSError as error:
            self._record_write_error(error)
        else:
            self._failing_since = None

    def _append_text(self, path: Path, text: str) -> None:
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            self._record_write_error(error)

    def _record_write_error(self, error: OSError) -> None:
        now, since = time.monotonic(), self._failing_since
        self._failing_since = since or now
        with contextlib.suppress(OSError):
            if error.errno in DISK_FULL_ERRNOS or now - self._failing_since >= _MAX_OUTAGE_S:
                self.write_error = self.write_error or error
                self._reserve_path.unlink(missing_ok=True)
            if since is None:
                get_logger().error("cannot write the attempt's files", error=str(error))
