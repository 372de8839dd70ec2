// The results of jobs and sweeps as a Pareto plot and a table. The daemon computes the frontier and the best point.

import { getJson } from "../lib/api.js";
import { formatCount } from "../lib/format.js";
import { useResource } from "../lib/hooks.js";
import { html } from "../lib/html.js";
import { assignColors, createScatterConfig, listLegendEntries } from "../lib/plot.js";
import { buildRoute } from "../lib/router.js";
import { DownloadButton } from "./action-button.js";
import { Card, EmptyState, ErrorNote, Legend, Note, Placeholder } from "./basics.js";
import { ChartCanvas } from "./chart-canvas.js";
import { PointTable } from "./point-table.js";
import { parseGoals, ResultsControls } from "./results-controls.js";

const LIVE_INTERVAL_S = 2;
const MAX_REMARK_COUNT = 20;

/**
 * `query` is the route's, with `x`, `y`, `goals`, `price`, `scale` and `chart`. The results are loaded again when
 * `version` changes, and continuously while `isLive`. `isOneJob` omits what compares jobs.
 */
export function ResultsExplorer({ refs, query, version, isLive, isOneJob, subtitle }) {
  const goals = parseGoals(query.goals);
  const request = { ref: refs, x: query.x, y: query.y, goal: goals.map((goal) => goal.text), price: query.price };
  const { data: view, error } = useResource(
    (signal) => getJson("v1/frontier", request, signal),
    [JSON.stringify(request), version],
    isLive ? LIVE_INTERVAL_S : null,
  );
  if (!view) return html`<${Card} title="Results"><${Placeholder} error=${error} /><//>`;
  const chart =
    view.charts.find(({ title }) => title === query.chart) ??
    view.charts.find(({ points }) => points.some(({ status }) => status === "valid")) ??
    view.charts[0];
  if (!chart && !view.other_points.length) {
    return html`<${Card} title="Results"><${EmptyState}>No point has finished${isLive && " yet"}.<//><//>`;
  }
  const exportButtons = ["csv", "json", "html"].map(
    (format) => html`
      <${DownloadButton} path="v1/report" query=${{ ...request, format }} fileName="${refs.join("_")}.${format}">
        ${format.toUpperCase()}
      <//>
    `,
  );
  const actions = html`<span class="quiet">Export</span>${exportButtons}`;
  return html`
    <${Card}
      class="results"
      title="Results"
      subtitle=${[subtitle, chart?.title].filter(Boolean).join(" · ")}
      actions=${actions}
    >
      ${chart && html`<${ResultsControls} view=${view} chart=${chart} goals=${goals} query=${query} />`}
      <${ErrorNote} error=${error} />
      ${chart && html`<${ChartSection} ...${{ view, chart, goals, isOneJob }} isLogarithmic=${query.scale === "log"} />`}
      ${view.other_points.length > 0 && html`<${PointTable} view=${view} points=${view.other_points} isOneJob=${isOneJob} />`}
      <${PointRemarks} points=${[...(chart?.points ?? []), ...view.other_points]} isOneJob=${isOneJob} />
    <//>
  `;
}

function ChartSection({ view, chart, goals, isOneJob, isLogarithmic }) {
  const [x, y] = [view.x, view.y].map((key) => view.measures.find((measure) => measure.key === key));
  const colors = assignColors(chart);
  const onSelect = isOneJob ? null : (point) => (location.hash = buildRoute(`jobs/${point.job}`));
  const createConfig = () =>
    createScatterConfig(chart, { x, y, measures: view.measures, goals, showsFrontier: true, isLogarithmic, onSelect });
  const isSimulated = chart.points.some((point) => ["mocker", "rehearsal"].includes(point.status));
  const incompleteCount = view.incomplete_jobs.length;
  return html`
    ${
      (!isOneJob || goals.length > 0) &&
      html`<${Note} tone=${chart.best ? "valid answer" : "warning answer"}>
        <b>${chart.summary}</b>
        ${incompleteCount > 0 && html` <span class="quiet">Not final: ${formatCount(incompleteCount, "job")} without all results.</span>`}
      <//>`
    }
    ${isSimulated && html`<${Note}>Mockers replaced the engines, so these metrics do not describe the model.<//>`}
    ${chart.caveats.map((caveat) => html`<${Note}>${caveat}<//>`)}
    <div class="plot">
      <${ChartCanvas}
        class=${isOneJob ? "short" : ""}
        createConfig=${createConfig}
        dependencies=${[chart, isLogarithmic]}
        label="${y.title} against ${x.title}"
      />
      ${!isOneJob && html`<${Legend} entries=${listLegendEntries(chart, goals.length > 0)} />`}
    </div>
    <${PointTable}
      view=${view}
      points=${chart.points}
      best=${chart.best}
      colors=${colors}
      hasGoal=${goals.length > 0}
      isOneJob=${isOneJob}
    />
  `;
}

function PointRemarks({ points, isOneJob }) {
  const remarks = points.flatMap((point) =>
    point.remarks.map((text) => `${isOneJob ? "" : `${point.name} `}${point.point}: ${text}`),
  );
  const shown = isOneJob ? remarks : remarks.slice(0, MAX_REMARK_COUNT);
  if (shown.length < remarks.length)
    shown.push(`${formatCount(remarks.length - shown.length, "further remark")}: see the export.`);
  return shown.map((text) => html`<p class="remark">${text}</p>`);
}
