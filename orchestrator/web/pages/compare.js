// Two jobs or sweeps side by side: the change at each matched point, and the settings that differ.

import { Card, EmptyState, ErrorNote, Note, Placeholder } from "../components/basics.js";
import { ResultsExplorer } from "../components/results-explorer.js";
import { Table } from "../components/table.js";
import { getJson } from "../lib/api.js";
import { formatCount, formatNumber } from "../lib/format.js";
import { useResource, useTitle } from "../lib/hooks.js";
import { html } from "../lib/html.js";
import { formatMeasure } from "../lib/plot.js";
import { buildRoute } from "../lib/router.js";

const SHOWN_KEYS = [
  "output_per_gpu",
  "output_per_user",
  "p50_ttft_ms",
  "p99_ttft_ms",
  "joules_per_token",
  "cost_per_million_tokens",
  "score",
];
const RANKING_KEYS = ["output_per_gpu", "output_throughput", "output_per_user", "score"];
const PAGE_SIZE = 25;
const MAX_WARNING_COUNT = 10;
// Without repeats there is no interval, so a smaller change is not colored.
const MIN_COLORED_PERCENT = 2;

const RefLink = ({ id }) =>
  html`<a class="mono" href=${buildRoute(`${id.startsWith("sw-") ? "sweeps" : "jobs"}/${id}`)}>${id}</a>`;

export function ComparePage({ query }) {
  const { a, b } = query;
  useTitle("Comparison");
  if (!a || !b) return html`<${EmptyState}>Select two jobs or sweeps in their lists to compare them.<//>`;
  return html`
    <div class="title">
      <h1>Comparison</h1>
      <span>A <${RefLink} id=${a} /> → B <${RefLink} id=${b} /></span>
      <div class="actions"><a class="button" href=${buildRoute("compare", { a: b, b: a })}>Swap</a></div>
    </div>
    <${ComparisonCards} key="${a} ${b}" a=${a} b=${b} query=${query} />
  `;
}

function ComparisonCards({ a, b, query }) {
  const request = { a, b, measure: [...SHOWN_KEYS, "output_throughput"] };
  const { data: comparison, error } = useResource((signal) => getJson("v1/comparison", request, signal), []);
  if (!comparison) return html`<${Placeholder} error=${error} />`;
  const hiddenCount = comparison.warnings.length - MAX_WARNING_COUNT;
  return html`
    <${ErrorNote} error=${error} />
    ${comparison.warnings.slice(0, MAX_WARNING_COUNT).map((warning) => html`<${Note}>${warning}<//>`)}
    ${hiddenCount > 0 && html`<${Note}><code>slurmserve compare</code> shows ${formatCount(hiddenCount, "further warning")}.<//>`}
    <${DifferencesCard} pairs=${comparison.pairs} />
    <${ChangesCard} comparison=${comparison} />
    ${
      comparison.unmatched.length > 0 &&
      html`<${Card} title="Points without a valid partner">
        <${Table}
          columns=${[{ title: "Point", class: "wrap", renderCell: (text) => text }]}
          rows=${comparison.unmatched}
          pageSize=${PAGE_SIZE}
        />
      <//>`
    }
    <${ResultsExplorer} refs=${[a, b]} query=${query} />
  `;
}

function DifferencesCard({ pairs }) {
  const entries = pairs.flatMap(({ name, differences }) => differences.map((difference) => ({ ...difference, name })));
  const rows = [...Map.groupBy(entries, ({ key, values }) => JSON.stringify([key, values])).values()];
  const columns = [
    { title: "Setting or version", class: "mono wrap", renderCell: ([{ key }]) => key.replace(/^recipe\./, "") },
    ...["A", "B"].map((title, index) => ({ title, class: "mono wrap", renderCell: ([{ values }]) => values[index] })),
    pairs.length > 1 && {
      title: "In",
      class: "wrap",
      renderCell: (group) => (group.length === pairs.length ? "all" : group.map(({ name }) => name).join(", ")),
    },
  ];
  return (
    pairs.length > 0 &&
    html`<${Card} title="Differences">
      ${rows.length ? html`<${Table} columns=${columns.filter(Boolean)} rows=${rows} />` : html`<p class="quiet">No recorded setting or version differs.</p>`}
    <//>`
  );
}

function ChangesCard({ comparison: { points, measures } }) {
  if (!points.length) return null;
  const hasGpuCounts = measures.some(({ key }) => key === "output_per_gpu");
  const shown = measures.filter(
    ({ key }) => SHOWN_KEYS.includes(key) || (key === "output_throughput" && !hasGpuCounts),
  );
  const getLargestChange = ({ changes }) =>
    Math.max(0, ...RANKING_KEYS.map((key) => Math.abs(changes[key]?.percent ?? 0)));
  const isPaged = points.length > PAGE_SIZE;
  const rows = isPaged ? points.toSorted((a, b) => getLargestChange(b) - getLargestChange(a)) : points;
  const subtitle = formatCount(points.length, "matched point") + (isPaged ? ", the largest changes first" : "");
  const describeLoad = ({ isl, osl, point }) => [isl && osl && `${isl}/${osl}`, point].filter(Boolean).join(" ");
  const columns = [
    points.some(({ name }) => name) && {
      title: "Variant",
      class: "name",
      renderCell: ({ name }) => name,
      getSortKey: ({ name }) => name,
    },
    { title: "Point", renderCell: describeLoad },
    {
      title: "Conc.",
      class: "number",
      renderCell: ({ concurrency }) => formatNumber(concurrency),
      getSortKey: ({ concurrency }) => concurrency,
    },
    ...shown.map((measure) => ({
      title: measure.title,
      class: "number",
      renderCell: ({ changes }) =>
        changes[measure.key] && html`<${MeasureChange} measure=${measure} change=${changes[measure.key]} />`,
      getSortKey: ({ changes }) => changes[measure.key]?.percent,
    })),
  ];
  return html`<${Card} title="Changes from A to B" subtitle=${subtitle}>
    <${Table} columns=${columns.filter(Boolean)} rows=${rows} pageSize=${PAGE_SIZE} />
  <//>`;
}

function MeasureChange({ measure, change: { a, b, percent, within_noise: isNoise } }) {
  const isSignificant = isNoise === false || (isNoise === null && Math.abs(percent) >= MIN_COLORED_PERCENT);
  const tone = !isSignificant ? "quiet" : percent > 0 === measure.higher_is_better ? "gain" : "loss";
  return html`
    ${percent != null && html`<b class=${tone}>${percent >= 0 && "+"}${percent.toFixed(1)}%${isNoise && " (noise)"}</b>`}
    <small class="below">${formatMeasure(measure, a)} → ${formatMeasure(measure, b)}</small>
  `;
}
