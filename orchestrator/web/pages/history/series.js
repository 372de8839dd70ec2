// One recipe's points over time.

import {
  Badge,
  Card,
  Checkbox,
  EmptyState,
  ErrorNote,
  Legend,
  Note,
  Placeholder,
  Select,
} from "../../components/basics.js";
import { ChartCanvas } from "../../components/chart-canvas.js";
import { Table } from "../../components/table.js";
import { getJson } from "../../lib/api.js";
import { formatCount, formatTimestamp } from "../../lib/format.js";
import { useResource, useTitle } from "../../lib/hooks.js";
import { html } from "../../lib/html.js";
import { formatMeasure } from "../../lib/plot.js";
import { updateQuery } from "../../lib/router.js";
import { createHistoryConfig, getTrendColor } from "./chart.js";
import { ChangeList, RunLink, ShiftPercent, ShiftsCard, formatChange, getShiftTone } from "./shifts.js";

const POLL_INTERVAL_S = 15;

export function SeriesPage({ id, query: { measure, scale } }) {
  const loadSeries = (signal) => getJson(`v1/history/${encodeURIComponent(id)}`, { measure }, signal);
  const { data: view, error } = useResource(loadSeries, [id, measure], POLL_INTERVAL_S);
  useTitle(view?.summary.name, "History");
  if (!view) return html`<${Placeholder} error=${error} />`;
  const { name, model, gpu_type: gpuType, workload, engine_kind: kind, run_count: runCount } = view.summary;
  const runs = `${view.runs.length < runCount ? `the latest ${view.runs.length} of ` : ""}${formatCount(runCount, "run")}`;
  return html`
    <div class="title">
      <h1>${name}</h1>
      ${kind !== "real" && html`<${Badge} label=${kind} />`}
      <span class="quiet">${[model, gpuType, workload, runs].filter(Boolean).join(" · ")}</span>
    </div>
    <${ErrorNote} error=${error} />
    <${ShiftVerdict} view=${view} />
    <${TrendsCard} view=${view} isRelative=${scale !== "absolute"} />
    <${ShiftsCard} view=${view} />
    <${RunsCard} view=${view} />
  `;
}

function ShiftVerdict({ view: { summary, runs, shifts, required_run_count: requiredCount } }) {
  const shift = shifts.find(({ kind }) => kind !== "outlier");
  if (!summary.has_enough_runs) {
    return html`<${Note}
      >There are too few runs to tell a change from noise: a point needs ${requiredCount} valid runs.<//
    >`;
  }
  if (!shift) return html`<${Note} tone="valid">No lasting shift beyond the noise.<//>`;
  const [change, ...otherChanges] = shift.changes;
  return html`<${Note} tone="answer ${shift.kind === "step" ? (shift.is_regression ? "error" : "valid") : "warning"}">
    ${shift.measure.title} moved by ${shift.points.length > 1 && "up to "}<${ShiftPercent} shift=${shift} />${" at "}
    <${RunLink} run=${runs.find(({ run }) => run === shift.run)} />
    ${shift.kind === "step" ? " and stayed there. " : ". Another run is needed to confirm it. "}
    ${change ? html`What changed: <code>${formatChange(change)}</code>` : "No recorded image, version or setting differs"}
    ${otherChanges.length > 0 && `, and ${otherChanges.length} more`}.
  <//>`;
}

function TrendsCard({ view, isRelative }) {
  const { measure, measures, trends } = view;
  const actions = html`
    <${Checkbox}
      label="Relative to the first runs"
      checked=${isRelative}
      onChange=${(checked) => updateQuery({ scale: checked ? null : "absolute" })}
    />
    <${Select}
      label="Measure"
      options=${measures.map(({ key, title }) => [key, title])}
      value=${measure.key}
      onChange=${(key) => updateQuery({ measure: key })}
    />
  `;
  const entries = trends.map(({ point, noise_percent: noise }, index) => [
    getTrendColor(index),
    html`<div>
      ${point}<small class="below">${noise == null ? "too few runs" : `noise ${noise.toFixed(1)}%`}</small>
    </div>`,
  ]);
  return html`<${Card} title="Points over time" actions=${actions}>
    ${
      trends.length
        ? html`<div class="plot">
            <${ChartCanvas}
              createConfig=${() => createHistoryConfig(view, isRelative)}
              dependencies=${[view, isRelative]}
              label="${measure.title} of each point over time"
            />
            <${Legend} entries=${entries} />
          </div>`
        : html`<${EmptyState}>No valid point has this measure.<//>`
    }
  <//>`;
}

function RunsCard({ view: { runs, trends, shifts, measure } }) {
  const hasDistinctConcurrencies = new Set(trends.map(({ concurrency }) => concurrency)).size === trends.length;
  const renderValue = (trend, { run, index }) => {
    const shift = shifts.find(
      (each) =>
        each.run === run && each.measure.key === measure.key && each.points.some(({ point }) => point === trend.point),
    );
    const text = formatMeasure(measure, trend.values[index]);
    return shift ? html`<b class=${getShiftTone(shift)}>${text}</b>` : text;
  };
  const columns = [
    { title: "Run", class: "narrow", renderCell: (run) => html`<${RunLink} run=${run} />` },
    { title: "Measured", class: "narrow", renderCell: ({ measured_at: time }) => formatTimestamp(time) },
    ...trends.map((trend) => ({
      title: hasDistinctConcurrencies && trend.concurrency ? `Conc. ${trend.concurrency}` : trend.point,
      class: "number narrow",
      renderCell: (run) => renderValue(trend, run),
    })),
    {
      title: "Changes",
      class: "name",
      renderCell: ({ changes, excluded_point_count: count }) =>
        html`<${ChangeList}
            changes=${changes}
          />${count > 0 && html`<${Badge} tone="invalid" label="${formatCount(count, "point")} not valid" />`}`,
    },
  ];
  const rows = runs.map((run, index) => ({ ...run, index })).toReversed();
  return html`<${Card} title="Runs" subtitle=${measure.title} class="runs">
    <${Table} columns=${columns} rows=${rows} getKey=${({ run }) => run} pageSize=${25} />
  <//>`;
}
