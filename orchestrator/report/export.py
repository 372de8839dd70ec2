"""Exports a report as CSV or JSON, with one record per point."""

import csv
import io
from typing import Any

import msgspec

from orchestrator.model.codec import FORMAT
from orchestrator.report.charts import BenchmarkReport, ReportRow
from orchestrator.report.measures import COST, MEASURES

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def build_point_record(row: ReportRow) -> dict[str, Any]:
    point, gpus = row.point, row.point.metrics.get("gpus")
    return {
        "job": row.run.id,
        "name": row.run.name,
        "model": row.run.model,
        "gpu_type": row.run.gpu_type,
        "gpus": None if gpus is None else int(gpus),
        "point": point.point,
        "isl": point.isl,
        "osl": point.osl,
        "concurrency": point.concurrency,
        "verdict": point.verdict,
        "rehearsal": point.rehearsal,
        "frontier": row.on_frontier,
        **{key: measure.get_value(point) for key, measure in MEASURES.items() if measure is not COST},
        "reasons": "; ".join(point.reasons),
        "notes": "; ".join(point.notes),
        "mocker": point.mocker,
        COST.key: COST.get_value(point),
        **{f"ci95_{key}": measure.get_margin(point) for key, measure in MEASURES.items()},
    }


def _escape_csv_cell(value: object) -> object:
    """Prevent CSV injection: spreadsheets evaluate a cell that starts like a formula, even if it is quoted."""
    if isinstance(value, str) and (value.lstrip().startswith(_FORMULA_PREFIXES) or value[:1] in ("\t", "\r", "\n")):
        return f"'{value}"
    return str(value).lower() if isinstance(value, bool) else value


def render_csv(report: BenchmarkReport) -> bytes:
    records = [build_point_record(row) for row in report.rows]
    if not records:
        return b""
    text = io.StringIO()
    # Quoting all text keeps a name in one cell where the list separator is a semicolon.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(records[0])
    writer.writerows(map(_escape_csv_cell, each.values()) for each in records)
    return text.getvalue().encode()


def render_json(report: BenchmarkReport) -> bytes:
    document = {
        "format": FORMAT,
        "points": [build_point_record(row) | {"metrics": row.point.metrics} for row in report.rows],
        "runs": [
            {"job": run.id, "name": run.name, "mocker": run.has_mocker, "remark": run.remark, "facts": run.facts}
            for run in report.runs
        ],
        "caveats": {chart.title: chart.caveats for chart in report.charts if chart.caveats},
    }
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"
