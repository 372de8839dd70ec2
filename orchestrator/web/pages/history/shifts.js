// The runs at which a measure moved beyond its noise, and what changed at a run.

import { Badge, Card, JobLink } from "../../components/basics.js";
import { Table } from "../../components/table.js";
import { formatCount, formatTimestamp } from "../../lib/format.js";
import { html } from "../../lib/html.js";
import { formatMeasure } from "../../lib/plot.js";
import { buildRoute } from "../../lib/router.js";

const MAX_SHOWN_CHANGES = 6;
const KIND_LABELS = { step: "lasting", unconfirmed: "unconfirmed", outlier: "outlier" };

export const formatChange = ({ key, before, after }) => `${key}: ${before ?? "unset"} → ${after ?? "unset"}`;
export const formatShiftPercent = ({ percent }) => `${percent > 0 ? "+" : ""}${percent.toFixed(1)}%`;
export const getShiftTone = (shift) => (shift.kind === "outlier" ? "quiet" : shift.is_regression ? "loss" : "gain");

export const ShiftPercent = ({ shift }) =>
  html`<b class=${getShiftTone(shift)}>${formatShiftPercent(shift.points[0])}</b>`;

export const RunLink = ({ run }) =>
  run.has_job ? html`<${JobLink} id=${run.run} />` : html`<span class="mono" title=${run.source}>${run.run}</span>`;

export function ChangeList({ changes }) {
  const renderChange = (change) =>
    html`<div><${Badge} label=${change.kind} /> <span class="mono">${formatChange(change)}</span></div>`;
  const rest = changes.slice(MAX_SHOWN_CHANGES);
  return html`${changes.slice(0, MAX_SHOWN_CHANGES).map(renderChange)}
  ${
    rest.length > 0 &&
    html`<details>
      <summary class="quiet">${formatCount(rest.length, "more change")}…</summary>
      ${rest.map(renderChange)}
    </details>`
  }`;
}

function MovedMeasure({ shift }) {
  const { measure, points } = shift;
  const [{ point, before, after, noise_percent: noise }] = points;
  const details = points.map((each) => `${formatShiftPercent(each)} for ${each.point}`).join("\n");
  return html`<div title=${details}>
    <${ShiftPercent} shift=${shift} /> ${measure.title}
    <small class="below">
      ${formatMeasure(measure, before)} → ${formatMeasure(measure, after)} for ${point}, noise
      ${noise.toFixed(1)}%${points.length > 1 && `; ${formatCount(points.length - 1, "more point")}`}
    </small>
  </div>`;
}

/** Shows one row for all measures that moved between the same two runs. */
export function ShiftsCard({ view }) {
  const runs = new Map(view.runs.map((run) => [run.run, run]));
  const rows = [...Map.groupBy(view.shifts, (shift) => `${shift.run} ${shift.previous_run} ${shift.kind}`).values()];
  const columns = [
    {
      title: "Run",
      class: "narrow",
      renderCell: ([{ run, measured_at: time }]) =>
        html`<${RunLink} run=${runs.get(run)} /><small class="below">${formatTimestamp(time)}</small>`,
    },
    {
      title: "Shift",
      class: "narrow",
      renderCell: ([{ kind }]) =>
        html`<${Badge} label=${KIND_LABELS[kind]} tone=${{ step: "running", unconfirmed: "warning" }[kind]} />`,
    },
    {
      title: "Largest change of each measure",
      class: "narrow",
      renderCell: (shifts) => shifts.map((shift) => html`<${MovedMeasure} shift=${shift} />`),
    },
    {
      title: "What changed there",
      class: "name",
      renderCell: ([{ changes }]) =>
        changes.length
          ? html`<${ChangeList} changes=${changes} />`
          : html`<span class="quiet">No recorded image, version or setting differs.</span>`,
    },
    {
      title: "",
      class: "narrow",
      renderCell: ([{ run: b, previous_run: a }]) =>
        runs.get(a).has_job && runs.get(b).has_job && html`<a href=${buildRoute("compare", { a, b })}>Compare</a>`,
    },
  ];
  return (
    rows.length > 0 &&
    html`<${Card} title="Shifts" class="shifts"><${Table} columns=${columns} rows=${rows} pageSize=${10} /><//>`
  );
}
