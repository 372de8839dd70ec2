// The recipes of the result history, each with its latest shift.

import { RelativeTime, Badge, Card, EmptyState, ErrorNote, Note, Placeholder } from "../../components/basics.js";
import { Pager } from "../../components/pager.js";
import { Table } from "../../components/table.js";
import { getJson } from "../../lib/api.js";
import { formatNumber } from "../../lib/format.js";
import { useResource, useTitle } from "../../lib/hooks.js";
import { html } from "../../lib/html.js";
import { buildRoute, updateQuery } from "../../lib/router.js";
import { ShiftPercent } from "./shifts.js";

const POLL_INTERVAL_S = 5;

const COLUMNS = [
  {
    title: "Recipe",
    class: "name",
    renderCell: ({ name, latest_run: run, engine_kind: kind }) =>
      html`<a class="plain" href=${buildRoute(`history/${run}`)}>${name}</a
        >${kind !== "real" && html`<${Badge} label=${kind} />`}`,
  },
  { title: "Model", class: "wrap optional", renderCell: ({ model }) => model || null },
  { title: "GPU", class: "optional", renderCell: ({ gpu_type: type }) => type || null },
  { title: "Workload", class: "wrap optional", renderCell: ({ workload }) => workload || null },
  { title: "Runs", class: "number", renderCell: ({ run_count: count }) => formatNumber(count) },
  { title: "Latest run", renderCell: ({ measured_at: time }) => html`<${RelativeTime} time=${time} />` },
  { title: "Latest shift", renderCell: (summary) => html`<${LatestShift} summary=${summary} />` },
];

export function HistoryPage({ query: { search = "", cursor } }) {
  useTitle("History");
  const loadPage = (signal) => getJson("v1/history", { search, cursor }, signal);
  const { data: page, error } = useResource(loadPage, [search, cursor], POLL_INTERVAL_S);
  const input = html`<input
    type="search"
    placeholder="Search recipes"
    aria-label="Search recipes"
    maxlength="200"
    value=${search}
    onInput=${(event) => updateQuery({ search: event.target.value, cursor: null })}
  />`;
  return html`<${Card} title="History" subtitle="each recipe's results over time" actions=${input}>
    ${page ? html`<${SeriesList} page=${page} error=${error} search=${search} cursor=${cursor} />` : html`<${Placeholder} error=${error} />`}
  <//>`;
}

function SeriesList({ page, error, search, cursor }) {
  const recipeCount = new Set(page.series.map(({ name }) => name)).size;
  const hint = html`Jobs are added when they end. <code>slurmserve history import</code> adds result directories.`;
  return html`
    <${ErrorNote} error=${error} />
    ${!page.is_complete && html`<${Note}>The history is being updated, so some runs may be missing.<//>`}
    ${page.damaged_files.slice(0, 5).map(({ path, problem, hint }) => html`<${Note} tone="error">${path} ${problem}. ${hint}<//>`)}
    ${
      recipeCount
        ? html`<${Table} columns=${COLUMNS} rows=${page.series} getKey=${(summary) => summary.latest_run} />
            <${Pager} page=${page} cursor=${cursor} rowCount=${recipeCount} noun="recipe" />`
        : html`<${EmptyState}>${search ? "No recipe matches." : hint}<//>`
    }
  `;
}

function LatestShift({ summary: { latest_shift: shift, has_enough_runs: hasEnoughRuns } }) {
  if (!shift) return html`<span class="quiet">${hasEnoughRuns ? "none" : "too few runs"}</span>`;
  return html`<${ShiftPercent} shift=${shift} /> ${shift.measure.title}
    <small
      >${shift.kind === "unconfirmed" ? "unconfirmed" : html`<${RelativeTime} time=${shift.measured_at} />`}</small
    >`;
}
