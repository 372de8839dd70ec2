import { useMemo } from "preact/hooks";
import { formatNumber } from "../lib/format.js";
import { html, joinClasses } from "../lib/html.js";
import { formatMargin, formatMeasure } from "../lib/plot.js";
import { buildRoute } from "../lib/router.js";
import { Badge } from "./basics.js";
import { Table } from "./table.js";

const DEFAULT_KEYS = [
  ...["output_per_gpu", "output_per_user", "output_throughput", "p50_ttft_ms", "p99_ttft_ms", "p99_itl_ms"],
  ...["cost_per_million_tokens", "joules_per_token", "cached_share", "score"],
];

/** A sortable table of `points` from `view`. Across jobs, those that meet the goal come first, the best at the top. */
export function PointTable({ view, points, best, colors, hasGoal, isOneJob }) {
  const isBest = (point) => !isOneJob && point.job === best?.job && point.point === best.point;
  const rows = useMemo(() => (isOneJob ? points : rankPoints(points, view)), [points]);
  const measures = [...new Set([view.y, view.x, ...DEFAULT_KEYS])]
    .map((key) => view.measures.find((measure) => measure.key === key))
    .filter((measure) => measure && points.some((point) => measure.key in point.values));
  const renderName = (point) => html`
    <a class="plain" href=${buildRoute(`jobs/${point.job}`)}
      >${colors && html`<i class="dot ${colors.get(point.name) ?? ""}" />`}${point.name}</a
    >
  `;
  const renderVerdict = (point) => html`
    <${Badge} label=${point.status} />
    ${isBest(point) ? html`<${Badge} label="best" />` : !isOneJob && point.on_frontier && html`<${Badge} label="frontier" />`}
  `;
  const createCountColumn = (title, key, className) =>
    points.some((point) => point[key]) && {
      title,
      class: joinClasses("number", className),
      renderCell: (point) => formatNumber(point[key]),
      getSortKey: (point) => point[key],
    };
  const columns = [
    !isOneJob && { title: "Variant", class: "name", renderCell: renderName, getSortKey: (point) => point.name },
    (isOneJob || points.some((point) => !point.concurrency)) && {
      title: "Point",
      class: "mono",
      renderCell: (point) => point.point,
      getSortKey: (point) => point.point,
    },
    { title: "Verdict", renderCell: renderVerdict, getSortKey: (point) => point.status },
    !isOneJob && createCountColumn("GPUs", "gpus", "optional"),
    createCountColumn("Conc.", "concurrency"),
    ...measures.map((measure) => ({
      title: measure.title,
      class: "number",
      renderCell: (point) =>
        measure.key in point.values
          ? html`${formatMeasure(measure, point.values[measure.key])}<small class="margin"
                >${formatMargin(measure, point)}</small
              >`
          : null,
      getSortKey: (point) => point.values[measure.key],
    })),
  ];
  return html`<${Table}
    columns=${columns.filter(Boolean)}
    rows=${rows}
    pageSize=${isOneJob ? 100 : 25}
    getKey=${(point) => `${point.job} ${point.point}`}
    getClass=${(point) => joinClasses(isBest(point) && "is-best", !point.meets_goal && (hasGoal || point.status === "invalid") && "is-excluded")}
  />`;
}

function rankPoints(points, view) {
  const sign = view.measures.find(({ key }) => key === view.y).higher_is_better ? 1 : -1;
  const getScore = ({ values }) => (view.y in values ? sign * values[view.y] : -Number.MAX_VALUE);
  return points.toSorted((a, b) => b.meets_goal - a.meets_goal || getScore(b) - getScore(a));
}
