"""An entry in a job's event log."""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.model.codec import SHARED_FORMAT


@dataclass(frozen=True, kw_only=True, slots=True)
class Event:
    format: int = SHARED_FORMAT
    seq: int
    """The sequence number, which starts at 1 in each file."""
    time: float
    kind: str
    message: str
    """A human-readable description."""
    step: str | None = None
    node: str | None = None
    data: dict[str, Any] = field(default_factory=dict)
