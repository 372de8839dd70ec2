"""The results table."""

from collections.abc import Sequence

from orchestrator.cli.views.text import colorize_state, format_columns, sanitize_text
from orchestrator.model.job import JobPoint, JobView
from orchestrator.model.records import replace
from orchestrator.report.measures import CACHED, ENERGY, MEASURES, OUTPUT, PER_GPU, PER_USER, SCORE

REHEARSAL_NOTICE = "mockers replaced the engines, so the metrics do not describe the model"
_MOCKER_NOTICE = "the engines were simulated, so the metrics do not describe a real engine"

# Titles and measures. A column is shown when any point has its measure.
_COLUMNS = {
    "OUT TOK/S": replace(OUTPUT, spec=",.1f"),
    "PER GPU": PER_GPU,
    "PER USER": PER_USER,
    "TTFT P50 MS": MEASURES["p50_ttft_ms"],
    "TTFT P99 MS": MEASURES["p99_ttft_ms"],
    "ITL P99 MS": MEASURES["p99_itl_ms"],
    "CACHED": CACHED,
    "J/TOKEN": ENERGY,
    "SCORE": SCORE,
}


def format_results(jobs: Sequence[JobView]) -> str:
    """Return a table of the finished points, followed by their reasons and notes. Empty if there are none."""
    points = [(job, point) for job in jobs for point in job.points]
    if not points:
        return ""
    columns: dict[str, list[object]] = {}
    if len(jobs) > 1:
        columns["JOB"] = [job.job for job, _ in points]
        columns["NAME"] = [job.name for job, _ in points]
    loads = [(point.isl, point.osl, point.concurrency) for _, point in points]
    distinct = {(job.job, load) for (job, _), load in zip(points, loads, strict=True)}
    if len(distinct) < len(points) or any(None in load for load in loads):
        columns["POINT"] = [point.point for _, point in points]
    columns |= zip(("ISL", "OSL", "CONC"), map(list, zip(*loads, strict=True)), strict=True)
    for title, measure in _COLUMNS.items():
        columns[title] = [measure.format_value(point) or None for _, point in points]
    columns["VERDICT"] = [point.verdict + _describe_simulation(job, point) for job, point in points]
    lines = [format_columns(columns)]
    for job, point in points:
        name = f"{job.job} {point.point}" if len(jobs) > 1 else point.point
        if point.reasons:
            reasons = sanitize_text("; ".join(point.reasons))
            lines.append(f"{sanitize_text(name)} is {colorize_state(point.verdict)}: {reasons}")
        lines += [sanitize_text(f"{name}: {note}") for note in point.notes]
    if any(job.rehearsal for job, _ in points):
        lines.append(f"{colorize_state('rehearsal')}: {REHEARSAL_NOTICE}")
    if any(point.mocker and not job.rehearsal for job, point in points):
        lines.append(f"{colorize_state('mocker')}: {_MOCKER_NOTICE}")
    return "\n".join(lines)


def format_best(title: str, summary: str, caveats: Sequence[str]) -> str:
    """Return the best point of the chart `title`, followed by its caveats."""
    return "\n  ".join(map(sanitize_text, (title, summary, *caveats)))


def _describe_simulation(job: JobView, point: JobPoint) -> str:
    return " (rehearsal)" if job.rehearsal else " (mocker)" if point.mocker else ""
