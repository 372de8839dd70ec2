"""Draws a report's charts as a PNG, which needs no browser."""

import contextlib
import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from orchestrator.model.errors import UsageError
from orchestrator.report.charts import BenchmarkReport, ReportChart, ReportRow
from orchestrator.report.measures import ENERGY, LATENCIES, PER_GPU, PER_USER, SCORE, ReportMeasure
from orchestrator.report.runs import get_point_status

_PALETTE = "#2563d9 #e07b00 #16804a #7c4ddb #0e9fb0 #d6409f #8a6a2f #9aa500 #16397f #b0452f".split()  # noqa: SIM905
_FALLBACK_COLOUR = "#aab1bd"
_TEXT_COLOUR, _MUTED_COLOUR, _INVALID_COLOUR = "#1b212b", "#626c7c", "#cc3030"
_MARKERS = {"valid": "o", "invalid": "X", "unverified": "s", "rehearsal": "^", "mocker": "^"}
_LEGEND_NOTES = {"mocker": "simulated"}
_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.color": _TEXT_COLOUR,
    "text.parse_math": False,
    "axes.edgecolor": "#c4c9d2",
    "axes.labelcolor": _MUTED_COLOUR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "grid.color": "#eceef2",
    "xtick.color": _MUTED_COLOUR,
    "ytick.color": _MUTED_COLOUR,
    "figure.constrained_layout.w_pad": 0.08,
    "figure.constrained_layout.h_pad": 0.06,
}
_WIDTH, _HEIGHT = 12.0, 7.8
_MAX_CHARTS_PER_IMAGE = 12
_MAX_LABELLED_POINTS = 24
_MAX_SCORES = 40
_TICK_FORMATTER = FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1000 else f"{value:.4g}")


def _assign_colours(chart: ReportChart) -> dict[str, str]:
    """Map run labels to colours. With more runs than colours, only runs on the frontier get one."""
    labels = list(dict.fromkeys(row.label for row in chart.rows))
    if len(labels) > len(_PALETTE):
        labels = list(dict.fromkeys(row.label for row in chart.frontier))
    return dict(zip(labels, _PALETTE, strict=False))


def _truncate_middle(text: str, width: int) -> str:
    """Shorten `text` to `width`, keeping its end, where the names of a sweep differ."""
    text = "".join(char if char.isprintable() else " " for char in text)
    return text if len(text) <= width else f"{text[: width // 3]}…{text[width // 3 - width + 1 :]}"


def _draw_series(
    axes: Axes, chart: ReportChart, x: ReportMeasure | None, y: ReportMeasure, *, size: float, dashed: bool = False
) -> bool:
    """Draw a curve through each run's valid points and a marker for every point. Return whether any exists.

    If `x` is None, the x axis is the concurrency.
    """
    colours = _assign_colours(chart)
    curves: dict[str, list[tuple[float, float]]] = {}
    markers: dict[str, list[tuple[float, float, ReportRow]]] = {}
    for row in chart.rows:
        x_value, y_value = x.get_value(row.point) if x else row.point.concurrency, y.get_value(row.point)
        if x_value and y_value:
            markers.setdefault(get_point_status(row.point), []).append((x_value, y_value, row))
            if row.point.verdict == "valid":
                curves.setdefault(row.label, []).append((x_value, y_value))
            if not dashed and (margin := y.get_margin(row.point)):
                axes.vlines(
                    x_value,
                    max(y_value - margin, y_value / 10),
                    y_value + margin,
                    colours.get(row.label, _FALLBACK_COLOUR),
                    lw=1,
                )
    for label, curve in curves.items():
        if len(curve) > 1 and (label in colours or len(curves) < 10 * len(_PALETTE)):
            style = (0, (3, 2)) if dashed else "-"
            axes.plot(*zip(*curve, strict=True), c=colours.get(label, _FALLBACK_COLOUR), lw=1.2, ls=style, alpha=0.7)
    for status, samples in markers.items():
        samples.sort(key=lambda each: each[2].label in colours)
        xs, ys, rows = zip(*samples, strict=True)
        row_colours = [colours.get(row.label, _FALLBACK_COLOUR) for row in rows]
        axes.scatter(
            xs,
            ys,
            s=size * (0.35 if dashed else 1.5 if status == "invalid" else 1),
            marker=_MARKERS[status],
            facecolors=row_colours if status == "valid" else "white",
            edgecolors=_INVALID_COLOUR if status == "invalid" else row_colours,
            linewidths=0 if status == "valid" else 1.1,
            zorder=3,
        )
    axes.xaxis.set_major_formatter(_TICK_FORMATTER)
    axes.yaxis.set_major_formatter(_TICK_FORMATTER)
    return bool(markers)


def _draw_frontier(axes: Axes, chart: ReportChart, throughput: ReportMeasure) -> None:
    if not _draw_series(axes, chart, PER_USER, throughput, size=42):
        axes.text(0.5, 0.5, "No point has these metrics", transform=axes.transAxes, ha="center", color=_MUTED_COLOUR)
    coordinates = [(PER_USER.get_value(row.point) or 0, throughput.get_value(row.point) or 0) for row in chart.frontier]
    if coordinates:
        xs, ys = zip(*coordinates, strict=True)
        axes.plot(xs, ys, c=_TEXT_COLOUR, lw=7, alpha=0.11, solid_capstyle="round", zorder=1)
        axes.scatter(xs, ys, s=120, facecolors="none", edgecolors=_TEXT_COLOUR, linewidths=1, zorder=2)
    if len(coordinates) <= _MAX_LABELLED_POINTS:
        for coordinate, row in zip(coordinates, chart.frontier, strict=True):
            text = f"{row.point.concurrency or ''}"
            axes.annotate(text, coordinate, xytext=(7, 6), textcoords="offset points", fontsize=8, color=_MUTED_COLOUR)
    axes.margins(0.07)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.03)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.03)
    axes.set_xlabel("Output tokens/s per user")
    axes.set_ylabel(f"{'Output' if throughput is PER_GPU else 'Input + output'} tokens/s per GPU")


def _draw_legend(axes: Axes, chart: ReportChart) -> None:
    colours = _assign_colours(chart)
    entries = [
        (textwrap.fill(_truncate_middle(label, 76), 40), Line2D([], [], c=each, marker="o", lw=1.2))
        for label, each in colours.items()
    ]
    if other_count := len({row.label for row in chart.rows}) - len(colours):
        entries.append((f"{other_count:,} other runs", Line2D([], [], c=_FALLBACK_COLOUR, marker="o", lw=1.2)))
    if chart.frontier:
        ring = Line2D([], [], c="#e5e6e8", lw=7, marker="o", ms=10, mfc="none", mec=_TEXT_COLOUR)
        entries.append(("Pareto frontier, with concurrency", ring))
    for status in sorted({get_point_status(row.point) for row in chart.rows} - {"valid"}):
        edge = _INVALID_COLOUR if status == "invalid" else _MUTED_COLOUR
        mark = Line2D([], [], ls="", marker=_MARKERS[status], ms=8, mfc="white", mec=edge)
        suffix = _LEGEND_NOTES.get(status, "excluded from the frontier")
        entries.append((f"{status}, {suffix}", mark))
    labels, handles = zip(*entries, strict=True)
    axes.axis("off")
    axes.legend(handles, labels, loc="upper left", frameon=False, fontsize=9, labelspacing=0.5, borderaxespad=0)


def _draw_latency(axes: Axes, chart: ReportChart, name: str, title: str) -> None:
    median, _, tail = LATENCIES[name]
    if any(row.point.concurrency and median.get_value(row.point) for row in chart.rows):
        axes.set_xscale("log", base=2)
        axes.set_yscale("log")
    _draw_series(axes, chart, None, median, size=16)
    _draw_series(axes, chart, None, tail, size=16, dashed=True)
    low, high = axes.get_ylim()
    if low > 0:
        steps = (1,) if high > 300 * low else (1, 2, 5) if high > 4 * low else (1, 1.2, 1.5, 2, 3, 4, 5, 6, 8)
        axes.set_ylim(low / 1.15, high * 1.15)
        axes.yaxis.set_major_locator(LogLocator(subs=steps))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_title(f"{title}, ms")
    axes.set_xlabel("Concurrency (p50 solid, p99 dashed)", fontsize=9)


def _draw_chart(figure: FigureBase, chart: ReportChart, throughput: ReportMeasure) -> None:
    top, bottom = figure.subfigures(2, 1, height_ratios=(2, 1.1), hspace=0.04, squeeze=False)[:, 0]
    main, legend = top.subplots(1, 2, width_ratios=(2.5, 1))
    _draw_frontier(main, chart, throughput)
    _draw_legend(legend, chart)
    has_energy = any(ENERGY.get_value(row.point) for row in chart.rows)
    panels = bottom.subplots(1, 3 + has_energy)
    titles = {"ttft": "Time to first token", "tpot": "Time per output token", "e2el": "End-to-end latency"}
    for axes, (name, title) in zip(panels, titles.items(), strict=False):
        _draw_latency(axes, chart, name, title)
    if has_energy:
        _draw_series(panels[-1], chart, PER_USER, ENERGY, size=16)
        panels[-1].set(title="GPU energy, J per token", xlim=(0, None), ylim=(0, None))
        panels[-1].set_xlabel("Output tokens/s per user", fontsize=9)


def _draw_scores(figure: FigureBase, rows: Sequence[ReportRow]) -> None:
    axes = figure.subplots()
    shown = rows[:_MAX_SCORES]
    is_valid = [get_point_status(row.point) == "valid" for row in shown]
    bars = axes.barh(
        range(len(shown)),
        [SCORE.get_value(row.point) or 0 for row in shown],
        height=0.6,
        color=[_PALETTE[0] if each else _FALLBACK_COLOUR for each in is_valid],
    )
    notes = ["" if each else f" {get_point_status(row.point)}" for row, each in zip(shown, is_valid, strict=True)]
    axes.bar_label(
        bars, [SCORE.format_value(row.point) + note for row, note in zip(shown, notes, strict=True)], padding=4
    )
    axes.set_yticks(range(len(shown)), [_truncate_middle(f"{row.label} · {row.point.point}", 56) for row in shown])
    axes.set(ylim=(len(shown) - 0.4, -0.6), xlim=(0, max(1.15, axes.get_xlim()[1] * 1.1)))
    axes.grid(False, axis="y")
    part = f", the first {len(shown)} of {len(rows)}" if len(rows) > len(shown) else ""
    figure.suptitle(f"Accuracy{part}", x=0.01, ha="left", fontsize=13, weight="bold")


@contextlib.contextmanager
def _apply_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # matplotlib warns once per glyph that the bundled font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def render_png(report: BenchmarkReport) -> bytes:
    """Return one image with all charts stacked vertically, followed by the accuracy scores."""
    scores = [row for row in report.rows if SCORE.get_value(row.point) is not None]
    heights = [_HEIGHT] * len(report.charts) + [1 + 0.32 * len(scores[:_MAX_SCORES])] * bool(scores)
    if not heights:
        raise UsageError("no point has a metric to plot", hint="An HTML report lists the points and their verdicts.")
    if len(report.charts) > _MAX_CHARTS_PER_IMAGE:
        raise UsageError(
            f"these runs need {len(report.charts)} charts, and a PNG holds at most {_MAX_CHARTS_PER_IMAGE}",
            hint="Write an HTML report, or name fewer jobs.",
        )
    image = io.BytesIO()
    with _apply_style():
        figure = Figure(figsize=(_WIDTH, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False, hspace=0.04)[:, 0]
        for part, chart in zip(parts, report.charts, strict=False):
            part.suptitle(_truncate_middle(chart.title, 100), x=0.01, ha="left", fontsize=13, weight="bold")
            if chart.caveats:
                caveats = "\n".join(textwrap.shorten(_truncate_middle(each, 400), 170) for each in chart.caveats)
                part.supxlabel(caveats, x=0.01, ha="left", fontsize=9, color="#a86200")
            _draw_chart(part, chart, report.y_measure)
        if scores:
            _draw_scores(parts[-1], scores)
        figure.savefig(image, format="png", dpi=130)
    return image.getvalue()
