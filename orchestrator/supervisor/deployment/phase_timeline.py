"""Splits a worker's start into phases, by the lines of its log as they arrive."""

import re
from typing import Literal, NamedTuple

from orchestrator.diagnosis.markers import SETUP_FINISHED
from orchestrator.model.bring_up import BringUpPhase, PhaseSpan
from orchestrator.model.records import replace

_MAX_LINE_BYTES = 4096
_MAX_SPAN_COUNT = 200
_SUCCESSORS = {
    "imports": ("imports", "init", "weights"),
    "init": ("weights", "compile"),
    "weights": ("weights", "compile"),
}
"""The phases that may begin during each of these, without a line that ends it."""
_EARLY_PHASES = ("container", "waiting", "imports", "unknown")


class _PhaseMarker(NamedTuple):
    edge: Literal["begin", "end"]
    phase: BringUpPhase
    pattern: re.Pattern[bytes]
    """A group in an end marker is the phase's duration in seconds."""


def _build_marker(edge: Literal["begin", "end"], phase: BringUpPhase, *patterns: str) -> _PhaseMarker:
    return _PhaseMarker(edge, phase, re.compile("|".join(patterns).encode()))


# From the logs of SGLang, vLLM and TRT-LLM. The first marker that matches a line applies.
_MARKERS = (
    _build_marker("begin", "imports", re.escape(SETUP_FINISHED)),
    _build_marker("begin", "init", r"Init torch distributed begin", r"world_size=\d+ rank=\d+ local_rank="),
    _build_marker(
        "begin",
        "weights",
        r"Load weight begin",
        r"Starting to load model",
        r"Prefetching [\d.]+ ?GB checkpoint files",
        r"Loading safetensors weights in parallel: +0%",
    ),
    _build_marker(
        "end",
        "weights",
        r"Load weight end\.(?: elapsed=(\d+\.\d+) s)?",
        r"Model loading took [\d.]+ GiB(?: memory)? and (\d+\.\d+) seconds",
        r"Loading weights took (\d+\.\d+) seconds",
        r"Model init total -- ",
    ),
    _build_marker(
        "end",
        "compile",
        r"torch\.compile (?:took|takes) (\d+\.\d+) s in total",
        r"torch\.compile and initial profiling/warmup run together took (\d+\.\d+) s",
        r"Dynamo bytecode transform time: (\d+\.\d+) s",
        r"Compiling a graph for .{0,60} takes (\d+\.\d+) s",
        r"Autotuning process ends",
        r"Warming up done\.",
        r"DeepGEMM warmup: 100%",
    ),
    _build_marker(
        "begin",
        "compile",
        r"Try DeepGEMM JIT Compiling",
        r"DeepGEMM warmup: +0%",
        r"Autotuning process starts",
        r"Warming up model for the compilation",
    ),
    _build_marker(
        "end",
        "graph_capture",
        r"Capture [\w ]{0,40}(?i:graph) end\.(?: (?:elapsed=|Time elapsed: )(\d+\.\d+) s)?",
        r"Graph capturing finished in (\d+) secs",
        r"Memory used after loading model weights",
    ),
    _build_marker(
        "begin",
        "graph_capture",
        r"Capture [\w ]{0,40}(?i:graph) begin",
        r"Capturing CUDA graphs[^%]{0,60} 0%",
        r"Creating CUDA graph instances",
    ),
    _build_marker(
        "begin",
        "registration",
        r"max_total_num_tokens=\d+, chunked_prefill_size=",
        r"init engine \(profile, create kv cache, warmup model\) took",
        r"Waiting for application startup",
    ),
)


class PhaseTimeline:
    """Time that no line accounts for belongs to the phase `unknown`."""

    def __init__(self) -> None:
        self._spans: list[PhaseSpan] = []
        self._outer_phase: BringUpPhase = "unknown"
        """The phase that a compilation has interrupted."""
        self._partial_line = b""

    @property
    def spans(self) -> tuple[PhaseSpan, ...]:
        return tuple(self._spans)

    @property
    def is_open(self) -> bool:
        return bool(self._spans) and self._spans[-1].end is None

    def begin_phase(self, phase: BringUpPhase, now: float) -> None:
        if not (self._spans and self._spans[-1].phase == phase):
            if self._spans:
                self._spans[-1] = replace(self._spans[-1], end=now)
            self._spans.append(PhaseSpan(phase=phase, start=now))

    def close(self, now: float, *, is_ready: bool) -> None:
        """End the timeline. If the worker is ready in an early phase, its log lacks the line that ends that phase."""
        if self.is_open:
            last = self._spans[-1]
            is_unaccounted = is_ready and last.phase != "registration"
            self._spans[-1] = replace(last, phase="unknown" if is_unaccounted else last.phase, end=now)

    def scan_chunk(self, chunk: bytes, now: float) -> None:
        *lines, partial_line = re.split(rb"[\r\n]", self._partial_line + chunk)
        # A progress bar's line is complete only at its next update, which may be minutes later.
        if partial_line.endswith(b"]"):
            lines, partial_line = [*lines, partial_line], b""
        self._partial_line = partial_line[:_MAX_LINE_BYTES]
        for line in lines:
            for marker in _MARKERS:
                if match := marker.pattern.search(line, 0, _MAX_LINE_BYTES):
                    self._apply_marker(marker, float(match[match.lastindex]) if match.lastindex else 0.0, now)
                    break

    def _apply_marker(self, marker: _PhaseMarker, duration_s: float, now: float) -> None:
        current = self._spans[-1].phase
        if len(self._spans) >= _MAX_SPAN_COUNT and marker.phase != "registration":
            self.begin_phase("unknown", now)
        elif marker.edge == "end":
            if current == marker.phase:
                self.begin_phase(self._outer_phase if current == "compile" else "unknown", now)
            self._reassign_unknown(marker.phase, now - duration_s, now)
        # Every rank logs these two, and a slow one does so after another has moved on.
        elif marker.phase not in ("imports", "init") or all(span.phase in _EARLY_PHASES for span in self._spans):
            if marker.phase not in _SUCCESSORS.get(current, (marker.phase,)):
                # The log lacks the line that ends this phase.
                current = "unknown"
                self._spans[-1] = replace(self._spans[-1], phase=current)
            if marker.phase == "compile" and current != "compile":
                self._outer_phase = current
            self.begin_phase(marker.phase, now)

    def _reassign_unknown(self, phase: BringUpPhase, start: float, now: float) -> None:
        """Assign the unknown time since `start` to `phase`. vLLM logs a compilation only when it has ended."""
        if start >= now:
            return
        boundaries: list[tuple[float, BringUpPhase]] = []
        for span in self._spans:
            is_covered = span.phase == "unknown" and (span.end or now) > start
            if not is_covered or span.start < start:
                boundaries.append((span.start, span.phase))
            if is_covered:
                boundaries.append((max(span.start, start), phase))
        boundaries.append((now, self._spans[-1].phase))
        self._spans = []
        for time, each_phase in boundaries:
            self.begin_phase(each_phase, time)
