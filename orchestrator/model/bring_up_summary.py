"""Summarises where the time of an attempt's bring-up went, and what would shorten it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import get_args

from orchestrator.model.attempt import AttemptStatus, StepStatus
from orchestrator.model.bring_up import BringUpPhase, BringUpView, WorkerBringUp

# A phase gets advice if it takes this share of the slowest worker's time.
_MIN_ADVICE_SHARE = 0.2
# A node is an outlier if it reads the weights this much more slowly than the fastest one in its role.
_OUTLIER_RATIO = 2.0
_ADVICE_BY_PHASE = {
    "container": "Use a smaller image, or set `policy.setup: baked` to run a setup script once instead of in each job.",
    "waiting": "The workers waited for other steps, whose times are in the table of steps.",
    "imports": "Build the image with compiled bytecode (`python -m compileall`), if it has none.",
    "graph_capture": "Capture fewer batch sizes, if the benchmark's concurrency does not reach the largest.",
}
_ADVICE_BY_PREFETCH_STATE = {
    "memory_limit": "The checkpoint does not fit in the host memory that the KV pools leave, so only its start was"
    " prefetched. Copy it to a local disk with `model.stage_dir`.",
    "not_cached": "The model's filesystem bypasses the page cache. Copy it to a local disk with `model.stage_dir`.",
    "failed": "The prefetch failed, so the engine read the checkpoint itself.",
}


def build_bring_up_view(report: AttemptStatus, now: float) -> BringUpView | None:
    steps = [step for step in report.steps if step.timeline]
    workers = tuple(_summarize_step(step, now) for step in steps)
    if report.reused or not workers:
        return None
    ranks: dict[tuple[str, int | None], list[WorkerBringUp]] = defaultdict(list)
    for step, summary in zip(steps, workers, strict=True):
        ranks[step.role, step.worker].append(summary)
    # Only a worker's first step reports that it is ready, and it waits for the rank that loads last.
    slowest = max(max(ranks.values(), key=lambda summaries: summaries[0].total_s), key=_get_loading_end)
    return BringUpView(
        workers=workers,
        slowest_step=slowest.step,
        slowest_nodes=slowest.nodes,
        advice=tuple(_iterate_advice(slowest, workers, report)) if slowest.spans[-1].end else (),
        weight_prefetches=report.weight_prefetches,
        compile_caches=report.compile_caches,
    )


def _get_loading_end(worker: WorkerBringUp) -> float:
    return max((span.end or math.inf for span in worker.spans if span.phase == "weights"), default=0.0)


def _summarize_step(step: StepStatus, now: float) -> WorkerBringUp:
    seconds: dict[str, float] = defaultdict(float)
    for span in step.timeline:
        seconds[span.phase] += (span.end or max(now, span.start)) - span.start
    return WorkerBringUp(
        step=step.name,
        role=step.role,
        nodes=step.nodes,
        total_s=sum(seconds.values()),
        phase_s={phase: seconds[phase] for phase in get_args(BringUpPhase) if phase in seconds},
        spans=step.timeline,
    )


def _iterate_advice(slowest: WorkerBringUp, workers: tuple[WorkerBringUp, ...], report: AttemptStatus) -> Iterator[str]:
    for phase, seconds in sorted(slowest.phase_s.items(), key=lambda item: -item[1]):
        if not seconds or seconds < _MIN_ADVICE_SHARE * slowest.total_s:
            break
        if phase == "weights":
            advice = _advise_on_weights(slowest, workers, report)
        else:
            advice = _advise_on_compiling(slowest, report) if phase == "compile" else _ADVICE_BY_PHASE.get(phase, "")
        if advice:
            yield f"{phase.replace('_', ' ').capitalize()} took {seconds / slowest.total_s:.0%}. {advice}"


def _advise_on_weights(slowest: WorkerBringUp, workers: tuple[WorkerBringUp, ...], report: AttemptStatus) -> str:
    prefetch = next((each for each in report.weight_prefetches if each.node in slowest.nodes), None)
    peer_times = [
        each.phase_s["weights"] for each in workers if each.role == slowest.role and "weights" in each.phase_s
    ]
    if slowest.phase_s["weights"] > _OUTLIER_RATIO * min(peer_times):
        return f"Other {slowest.role} workers took under half as long: check the storage on {','.join(slowest.nodes)}."
    if prefetch is None:
        return "The weights were not prefetched, because of `policy.prefetch_weights` or `load-format`."
    if prefetch.state in _ADVICE_BY_PREFETCH_STATE:
        return _ADVICE_BY_PREFETCH_STATE[prefetch.state]
    loading_start = next(span.start for span in slowest.spans if span.phase == "weights")
    if prefetch.state == "complete" and prefetch.duration_s <= loading_start - slowest.spans[0].start:
        return "The prefetch had finished, so that is the engine's own loader. Jobs that share a deployment avoid it."
    return "The filesystem was the limit. Keep the model on a local disk with `model.stage_dir`."


def _advise_on_compiling(slowest: WorkerBringUp, report: AttemptStatus) -> str:
    cache = next((each for each in report.compile_caches if each.node in slowest.nodes), None)
    if cache is None:
        return "Set `policy.compile_cache: true`."
    if cache.new_files:
        return "The compiled kernels were saved, and the next job with this image and GPU type starts with them."
    if cache.reason:
        return f"The compile cache is {cache.state}: {cache.reason}."
    if cache.state == "cold" and cache.new_files == 0:
        return "Nothing was written to the compile cache. Check whether the recipe or the image directs it elsewhere."
    return ""
