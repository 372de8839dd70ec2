"""Commands from the supervisor to the load generator, and events in the other direction. Each is one JSON line."""

import msgspec

from orchestrator.loadgen.analysis.pass_summary import PassSummary
from orchestrator.model.load import LoadSpec


class PrepareCommand(msgspec.Struct, tag=True):
    """Generate the prompts of `load` and start its sender processes, in the background."""

    load: LoadSpec


class PrefetchCommand(msgspec.Struct, tag=True):
    """Cache the prompts of a later job's `load`. The first WarmUpCommand stops the prefetching."""

    load: LoadSpec


class WarmUpCommand(msgspec.Struct, tag=True):
    """Answered by WarmUpEndedEvent."""

    load: LoadSpec
    may_cache: bool
    """Whether a worker or a router in the deployment may cache prompts."""


class MeasureCommand(msgspec.Struct, tag=True):
    """Answered by TrafficEndedEvent as soon as the traffic ends, and later by SummaryEvent."""

    load: LoadSpec
    partial_path: str = msgspec.field(name="lists")
    """The path of the partial result file, which receives the per-request lists."""


class TrafficEvent(msgspec.Struct, tag=True):
    in_flight: int
    received: int
    done: int
    total: int


class HeartbeatEvent(msgspec.Struct, tag=True):
    """Sent only while the load generator generates prompts or computes a summary."""


class WarmUpEndedEvent(msgspec.Struct, tag=True):
    started_at: float


class TrafficEndedEvent(msgspec.Struct, tag=True):
    started_at: float
    ended_at: float


class SummaryEvent(msgspec.Struct, tag=True):
    partial_path: str = msgspec.field(name="lists")
    summary: PassSummary


class WorkloadErrorEvent(msgspec.Struct, tag=True):
    """Prompt generation failed. The load generator exits after sending this."""

    what: str
    hint: str


GeneratorCommand = PrepareCommand | PrefetchCommand | WarmUpCommand | MeasureCommand
GeneratorEvent = (
    TrafficEvent | HeartbeatEvent | WarmUpEndedEvent | TrafficEndedEvent | SummaryEvent | WorkloadErrorEvent
)
