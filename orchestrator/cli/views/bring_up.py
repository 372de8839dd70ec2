"""Formats where the time of a bring-up went."""

from collections import Counter
from typing import get_args

from orchestrator.cli.views.text import format_count, format_duration, format_fields, format_styled_table
from orchestrator.model.bring_up import BringUpPhase, BringUpView, WeightPrefetchStatus


def format_bring_up(view: BringUpView) -> str:
    phases = [phase for phase in get_args(BringUpPhase) if any(phase in worker.phase_s for worker in view.workers)]
    rows = [
        (
            worker.step,
            *(format_duration(worker.phase_s[phase]) if phase in worker.phase_s else None for phase in phases),
            format_duration(worker.total_s),
        )
        for worker in view.workers
    ]
    table = format_styled_table(("BRING-UP", *(phase.upper().replace("_", " ") for phase in phases), "TOTAL"), rows)
    prefetch = max(view.weight_prefetches, key=lambda each: (each.state != "complete", each.duration_s), default=None)
    cache_counts = Counter((cache.state, cache.reason and f" ({cache.reason})") for cache in view.compile_caches)
    caches = (f"{state} on {format_count(count, 'node')}{reason}" for (state, reason), count in cache_counts.items())
    labelled_values = [
        ("slowest", f"{view.slowest_step} on {','.join(view.slowest_nodes)}"),
        ("prefetch", _format_prefetch(prefetch) if prefetch else None),
        ("cache", ", ".join(caches)),
        *(("advice", advice) for advice in view.advice),
    ]
    return f"{table}\n{format_fields(labelled_values)}"


def _format_prefetch(prefetch: WeightPrefetchStatus) -> str:
    resident = "an unknown part" if prefetch.resident_bytes is None else f"{prefetch.resident_bytes / 1e9:.1f} GB"
    detail = prefetch.error or (
        f"{prefetch.total_bytes / 1e9:.1f} GB in {format_duration(prefetch.duration_s)};"
        f" {resident} was in memory, and {prefetch.read_bytes / 1e9:.1f} GB was read"
    )
    return f"{prefetch.state.replace('_', ' ')} on {prefetch.node}: {detail}"
