// The Chart.js configuration of a series: a line for each point, with the changes and the shifts marked.

import { formatTimestamp } from "../../lib/format.js";
import { createBaseOptions, formatMeasure, getThemeColor } from "../../lib/plot.js";
import { formatChange, formatShiftPercent } from "./shifts.js";

const PALETTE_SIZE = 10;
const MAX_MARKER_RUN_COUNT = 60;
const MAX_TOOLTIP_CHANGES = 4;
const MAX_TOOLTIP_LINE_LENGTH = 80;

export const getTrendColor = (index) => `series-${index % PALETTE_SIZE}`;

/** With `isRelative`, each line shows the change in percent from the median of its first values. */
export function createHistoryConfig({ runs, trends, shifts, measure, required_run_count: requiredCount }, isRelative) {
  const shiftsByRun = Map.groupBy(
    shifts.filter((shift) => shift.measure.key === measure.key),
    (shift) => shift.run,
  );
  const datasets = trends.map((trend, trendIndex) => {
    const firstValues = trend.values.filter((value) => value != null).slice(0, requiredCount - 1);
    const reference = firstValues.toSorted((a, b) => a - b)[(firstValues.length - 1) >> 1] || 1;
    const toY = (value) => (isRelative ? 100 * (value / reference - 1) : value);
    const data = trend.values.flatMap((value, x) => {
      if (value == null) return [];
      const margin = trend.margins[x];
      const shift = shiftsByRun
        .get(runs[x].run)
        ?.find(({ points }) => points.some((each) => each.point === trend.point));
      return { x, y: toY(value), interval: margin && [toY(value - margin), toY(value + margin)], shift, trend };
    });
    const color = getThemeColor(getTrendColor(trendIndex));
    const getMarkerColor = ({ shift }) =>
      !shift ? color : getThemeColor(shift.kind === "outlier" ? "card" : shift.is_regression ? "red" : "green");
    const radius = runs.length > MAX_MARKER_RUN_COUNT && data.length > 1 ? 0 : 2.5;
    return {
      data,
      showLine: true,
      clip: false,
      borderColor: color,
      borderWidth: 1.5,
      pointBackgroundColor: data.map(getMarkerColor),
      pointRadius: data.map(({ shift }) => (shift ? 5.5 : radius)),
      pointHoverRadius: 6,
    };
  });
  const options = createBaseOptions({
    x: {
      title: "Runs, oldest first",
      min: -0.5,
      max: runs.length - 0.5,
      ticks: {
        precision: 0,
        includeBounds: false,
        callback: (index) => runs[index] && formatTimestamp(runs[index].measured_at).slice(0, 10),
      },
    },
    y: { title: isRelative ? `${measure.title}, change in %` : measure.title, beginAtZero: !isRelative, grace: "8%" },
  });
  options.layout.padding.top = 22;
  options.interaction.intersect = false;
  options.plugins.tooltip.filter = (item, index) => index === 0;
  options.plugins.tooltip.callbacks = {
    title: ([item]) => item && `${runs[item.raw.x].run}, ${formatTimestamp(runs[item.raw.x].measured_at)}`,
    label: ({ raw }) => describeDatum(raw, runs[raw.x], measure),
  };
  return { type: "scatter", data: { datasets, runs }, options, plugins: [MARKER_PLUGIN] };
}

function describeDatum({ x, trend, shift }, run, measure) {
  const margin = trend.margins[x] ? ` ±${formatMeasure(measure, trend.margins[x])}` : "";
  const moved = shift?.points.find(({ point }) => point === trend.point);
  return [
    `${trend.point}: ${formatMeasure(measure, trend.values[x])}${margin}`,
    moved && `${formatShiftPercent(moved)}, ${shift.kind}`,
    ...run.changes.slice(0, MAX_TOOLTIP_CHANGES).map(formatChange),
  ]
    .filter(Boolean)
    .map((line) => (line.length > MAX_TOOLTIP_LINE_LENGTH ? `${line.slice(0, MAX_TOOLTIP_LINE_LENGTH)}…` : line));
}

function drawLine(context, color, x, top, bottom) {
  context.strokeStyle = color;
  context.beginPath();
  context.moveTo(x, top);
  context.lineTo(x, bottom);
  context.stroke();
}

/** Draws the confidence intervals, and a labelled dashed line at each run with a change. */
const MARKER_PLUGIN = {
  id: "history-markers",
  beforeDatasetsDraw({ ctx: context, chartArea: area, scales: { x, y }, config: { data } }) {
    context.save();
    for (const { data: points, borderColor } of data.datasets) {
      for (const point of points.filter(({ interval }) => interval)) {
        const [bottom, top] = point.interval.map((value) => y.getPixelForValue(value));
        drawLine(
          context,
          borderColor,
          x.getPixelForValue(point.x),
          Math.max(top, area.top),
          Math.min(bottom, area.bottom),
        );
      }
    }
    const color = getThemeColor("quiet");
    Object.assign(context, { fillStyle: color, textAlign: "center", font: `11px ${Chart.defaults.font.family}` });
    context.setLineDash([3, 3]);
    let labelEnd = 0;
    for (const [index, { changes }] of data.runs.entries()) {
      if (!changes.length) continue;
      const [left, label] = [x.getPixelForValue(index), changes[0].kind];
      const halfWidth = context.measureText(label).width / 2 + 3;
      drawLine(context, `${color}99`, left, area.top, area.bottom);
      if (left - halfWidth < labelEnd) continue;
      context.fillText(label, left, area.top - 6);
      labelEnd = left + halfWidth;
    }
    context.restore();
  },
};
