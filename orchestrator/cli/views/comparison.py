"""Formats the result of `compare`."""

from orchestrator.cli.views.text import format_columns, format_styled_table, sanitize_text
from orchestrator.report.compare import MeasureChange, RunComparison
from orchestrator.report.measures import ENERGY, MEASURES, OUTPUT, PER_GPU, PER_USER, SCORE, ReportMeasure

_DEFAULT_COLUMNS = (PER_GPU.key, PER_USER.key, "p50_ttft_ms", "p99_ttft_ms", ENERGY.key, SCORE.key)
_MAX_VALUE_LENGTH = 80


def list_shown_keys(keys: tuple[str, ...]) -> tuple[str, ...]:
    """Return the keys of the measures that `format_comparison` may show for `keys`."""
    return OUTPUT.key, *(keys or _DEFAULT_COLUMNS)


def format_comparison(comparison: RunComparison, keys: tuple[str, ...], max_regression: float | None) -> str:
    """Return the changes in the measures `keys`, the unmatched points, the differences and the gate's result."""
    blocks = [
        _format_changes(comparison, keys or _DEFAULT_COLUMNS),
        "\n".join(map(sanitize_text, comparison.unmatched)),
        _format_differences(comparison),
    ]
    if max_regression is not None:
        lines = [sanitize_text(f"FAILED: {failure}") for failure in comparison.failures]
        blocks.append("\n".join(lines) or f"Passed: no regression beyond {max_regression:g}%.")
    return "\n\n".join(filter(None, blocks))


def _format_change(measure: ReportMeasure, change: MeasureChange | None) -> str | None:
    if change is None:
        return None
    percent = "" if change.percent is None else f" {change.percent:+.1f}%"
    suffix = " (noise)" if change.within_noise else " !" * change.regression
    return f"{change.a:{measure.spec}} -> {change.b:{measure.spec}}{percent}{suffix}"


def _format_changes(comparison: RunComparison, keys: tuple[str, ...]) -> str:
    matches = comparison.points
    if PER_GPU.key in keys and not any(PER_GPU.key in match.changes for match in matches):
        keys = (OUTPUT.key, *keys)
    columns: dict[str, list[object]] = {
        "NAME": [match.name or None for match in matches],
        "POINT": [match.point or None for match in matches],
        "ISL": [match.isl for match in matches],
        "OSL": [match.osl for match in matches],
        "CONC": [match.concurrency for match in matches],
        "ENGINE": ["mocker" if match.mocker else None for match in matches],
    }
    for key in keys:
        measure = MEASURES[key]
        columns[measure.title.upper()] = [_format_change(measure, match.changes.get(key)) for match in matches]
    return format_columns(columns)


def _format_differences(comparison: RunComparison) -> str:
    """Return one row for each distinct difference, however many run pairs share it."""
    pair_names: dict[tuple[str, tuple[str | None, ...]], list[str]] = {}
    for pair in comparison.pairs:
        for difference in pair.differences:
            pair_names.setdefault((difference.key, difference.values), []).append(pair.name)
    if not pair_names:
        return "No recorded setting or version differs." if comparison.pairs else ""
    has_multiple_pairs = len(comparison.pairs) > 1
    rows = [
        [
            key.removeprefix("recipe."),
            *map(_truncate_value, values),
            *["all" if len(names) == len(comparison.pairs) else ", ".join(names)] * has_multiple_pairs,
        ]
        for (key, values), names in pair_names.items()
    ]
    return format_styled_table(["DIFFERS", "A", "B", *["IN"] * has_multiple_pairs], rows)


def _truncate_value(value: str | None) -> str | None:
    return value if value is None or len(value) <= _MAX_VALUE_LENGTH else value[:_MAX_VALUE_LENGTH] + "..."
