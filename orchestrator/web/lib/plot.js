// Chart.js configurations for the points of `GET /v1/frontier`.
// The HTML report inlines this file, so it has no imports.

const PALETTE_SIZE = 10;
const OTHER_COLOR = "series-other";
const MAX_CURVE_COUNT = 60;
const MAX_INVALID_RATIO = 1.5;
const MIN_LABEL_DISTANCE_PX = 28;
const TOOLTIP_LINE_LENGTH = 40;
const TOOLTIP_KEYS = ["p50_ttft_ms", "p99_ttft_ms", "joules_per_token", "cost_per_million_tokens"];
const POINT_STYLES = {
  valid: "circle",
  mocker: "triangle",
  rehearsal: "triangle",
  unverified: "rect",
  invalid: "crossRot",
};
const STATUS_SYMBOLS = { mocker: "▲", rehearsal: "▲", unverified: "■", invalid: "✕" };
const numberFormats = new Map();

export const CONCURRENCY = { key: "concurrency", title: "Concurrency", digits: 0 };

export const getThemeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

const getValue = (point, { key }) => (key === CONCURRENCY.key ? point.concurrency : point.values[key]);
const isPlottable = (point, x, y) => getValue(point, x) != null && getValue(point, y) != null;

export function formatMeasure({ digits, is_share: isShare }, value) {
  if (value == null) return null;
  if (!numberFormats.has(digits)) {
    const options = { minimumFractionDigits: digits, maximumFractionDigits: digits };
    numberFormats.set(digits, new Intl.NumberFormat("en", options));
  }
  return numberFormats.get(digits).format(isShare ? 100 * value : value) + (isShare ? "%" : "");
}

/** Return "±N" for a repeated point, and otherwise "". */
export const formatMargin = (measure, point) =>
  point.margins[measure.key] ? `±${formatMeasure(measure, point.margins[measure.key])}` : "";

/** Map names to the color variables `series-N`. With more jobs than colors, only those on the frontier get one. */
export function assignColors({ points, best }) {
  let names = new Set(points.map((point) => point.name));
  if (names.size > PALETTE_SIZE) {
    names = new Set([best, ...points.filter((point) => point.on_frontier)].filter(Boolean).map((point) => point.name));
  }
  return new Map([...names].slice(0, PALETTE_SIZE).map((name, index) => [name, `series-${index}`]));
}

/** Return a [class, text] pair for each entry of the legend. */
export function listLegendEntries(chart, hasGoal) {
  const colors = assignColors(chart);
  const otherCount = new Set(chart.points.map((point) => point.name)).size - colors.size;
  const statuses = new Set(chart.points.map((point) => point.status).filter((status) => status !== "valid"));
  return [
    ...[...colors].map(([name, color]) => [color, name]),
    otherCount > 0 && [OTHER_COLOR, `${otherCount.toLocaleString("en")} other ${otherCount === 1 ? "run" : "runs"}`],
    chart.points.some((point) => point.on_frontier) && ["frontier-mark", "Pareto frontier, with concurrency"],
    chart.best && ["best-mark", "best"],
    hasGoal && ["missed-mark", "misses the goal"],
    ...[...statuses].map((status) => ["no-mark", `${STATUS_SYMBOLS[status]} ${status}`]),
  ].filter(Boolean);
}

/** Return the Chart.js options that every chart shares. `scales` holds the additional options of each axis. */
export function createBaseOptions(scales) {
  const color = getThemeColor("quiet");
  const createScale = ({ title, ticks, ...options }) => ({
    type: "linear",
    title: { display: true, text: title, color },
    ticks: { color, maxTicksLimit: 9, maxRotation: 0, ...ticks },
    grid: { color: getThemeColor("line") },
    border: { color: getThemeColor("faint") },
    ...options,
  });
  return {
    animation: false,
    maintainAspectRatio: false,
    locale: "en",
    layout: { padding: { top: 16, right: 16 } },
    interaction: { mode: "nearest", intersect: true },
    scales: { x: createScale(scales.x), y: createScale(scales.y) },
    plugins: { legend: { display: false }, tooltip: { displayColors: false, padding: 10 } },
  };
}

/**
 * Return the configuration of a scatter plot of `chart.points` on the measures `x` and `y`.
 *
 * `measures` are those of the view. Each of `goals` is {key, limit}. `onSelect(point)` handles a click.
 */
export function createScatterConfig(chart, { x, y, measures, goals = [], showsFrontier, isLogarithmic, onSelect }) {
  const points = chart.points.filter((point) => isPlottable(point, x, y));
  const [getX, getY] = [x, y].map((measure) => createCoordinateGetter(points, measure));
  const toDatum = (point) => ({ x: getX(point), y: getY(point), point });
  const frontier = showsFrontier ? points.filter((point) => point.on_frontier).map(toDatum) : [];
  const best = showsFrontier && chart.best && isPlottable(chart.best, x, y) ? toDatum(chart.best) : null;
  const createAxis = (measure) => ({
    title: measure.title,
    ...(isLogarithmic
      ? {
          type: "logarithmic",
          afterBuildTicks: (axis) => setLogarithmicTicks(axis, measure),
          ticks: { callback: formatTick },
        }
      : { beginAtZero: measure === y, grace: "4%" }),
  });
  const options = createBaseOptions({ x: createAxis(x), y: createAxis(y) });
  const tooltipMeasures = new Set([y, x, ...measures.filter(({ key }) => TOOLTIP_KEYS.includes(key))]);
  options.plugins.tooltip.filter = (item, index) => index === 0;
  options.plugins.tooltip.callbacks = {
    title: ([item]) => item && wrapText(item.raw.point.name),
    label: ({ raw }) => describePoint(raw.point, tooltipMeasures),
  };
  options.onClick = (_, [active], { data }) =>
    active && onSelect?.(data.datasets[active.datasetIndex].data[active.index].point);
  const datasets = createDatasets(points, toDatum, assignColors(chart), goals.length > 0 && showsFrontier);
  return {
    type: "scatter",
    data: { datasets, overlay: { points: points.map(toDatum), frontier, best, goals, x, y } },
    options,
    plugins: [OVERLAY_PLUGIN],
  };
}

/** Failed requests can give any value, so an invalid point is clamped. Otherwise it would compress all others. */
function createCoordinateGetter(points, measure) {
  const values = points.filter(({ status }) => status !== "invalid").map((point) => getValue(point, measure));
  const limit = (measure !== CONCURRENCY && MAX_INVALID_RATIO * values.reduce((a, b) => Math.max(a, b), 0)) || Infinity;
  return (point) => Math.min(getValue(point, measure), limit);
}

const formatTick = (value) => value.toLocaleString("en", { maximumSignificantDigits: 6 });

/** Chart.js puts nine ticks in each decade, and labels an arbitrary few. */
function setLogarithmicTicks(axis, measure) {
  const [base, factors] = measure === CONCURRENCY ? [2, [1]] : [10, axis.max > 300 * axis.min ? [1] : [1, 2, 5]];
  const firstExponent = Math.floor(Math.log(axis.min) / Math.log(base));
  const values = Array.from({ length: 32 }, (_, index) =>
    factors.map((factor) => factor * base ** (firstExponent + index)),
  )
    .flat()
    .filter((value) => value >= axis.min && value <= axis.max);
  if (values.length > 1) axis.ticks = values.map((value) => ({ value }));
}

function createDatasets(points, toDatum, colors, hasGoal) {
  const curves = Map.groupBy(points, (point) => point.name);
  return [...Map.groupBy(curves.values(), ([point]) => colors.get(point.name) ?? OTHER_COLOR)].flatMap(
    ([name, group]) => {
      const color = getThemeColor(name);
      const order = name === OTHER_COLOR ? 2 : 1;
      const markers = [...Map.groupBy(group.flat(), (point) => `${point.status} ${hasGoal && !point.meets_goal}`)];
      const lines = (curves.size <= MAX_CURVE_COUNT || name !== OTHER_COLOR ? group : []).map((curve) => ({
        data: curve.filter((point) => !["invalid", "unverified"].includes(point.status)).map(toDatum),
        showLine: true,
        borderColor: `${color}99`,
        borderWidth: 1.5,
        pointRadius: 0,
        pointHitRadius: 0,
        pointHoverRadius: 0,
        order: order + 2,
      }));
      return lines.concat(
        markers.map(([, members]) => ({
          data: members.map(toDatum),
          pointStyle: POINT_STYLES[members[0].status],
          backgroundColor: hasGoal && !members[0].meets_goal ? getThemeColor("card") : color,
          borderColor: members[0].status === "invalid" ? getThemeColor("red") : color,
          borderWidth: 1.5,
          pointRadius: name === OTHER_COLOR ? 2.5 : 4,
          pointHoverRadius: 6,
          pointHitRadius: 5,
          clip: false,
          order,
        })),
      );
    },
  );
}

const wrapText = (text) =>
  text.match(new RegExp(`.{1,${TOOLTIP_LINE_LENGTH}}(?:\\s|$)|.{${TOOLTIP_LINE_LENGTH}}`, "gsu")) ?? [];

function describePoint(point, measures) {
  const load = [
    point.concurrency ? `Concurrency ${point.concurrency}` : point.point,
    point.gpus && `${point.gpus} GPUs`,
  ];
  return [
    [...load, point.status].filter(Boolean).join(", "),
    ...[...measures]
      .filter(({ key }) => key in point.values)
      .map(
        (measure) =>
          `${measure.title}: ${formatMeasure(measure, point.values[measure.key])} ${formatMargin(measure, point)}`,
      ),
    ...wrapText(point.remarks.join("; ")).slice(0, 4),
  ];
}

/** Draws the frontier, the goals and the confidence intervals below the points, and the labels above them. */
const OVERLAY_PLUGIN = {
  id: "overlay",
  beforeDatasetsDraw({ ctx: context, scales, chartArea: area, data: { overlay } }) {
    const strokePath = (path, style) => {
      Object.assign(context, style).beginPath();
      for (const [x, y] of path) context.lineTo(scales.x.getPixelForValue(x), scales.y.getPixelForValue(y));
      context.stroke();
    };
    context.save();
    context.beginPath();
    context.rect(area.left, area.top, area.width, area.height);
    context.clip();
    const frontierPath = overlay.frontier.map(({ x, y }) => [x, y]).sort(([a], [b]) => a - b);
    strokePath(frontierPath, {
      strokeStyle: `${getThemeColor("text")}1c`,
      lineWidth: 10,
      lineJoin: "round",
      lineCap: "round",
    });
    const intervalStyle = { strokeStyle: `${getThemeColor("quiet")}70`, lineWidth: 1 };
    for (const { x, y, point } of overlay.points) {
      const [dx, dy] = [point.margins[overlay.x.key], point.margins[overlay.y.key]];
      if (dx)
        strokePath(
          [
            [Math.max(x - dx, scales.x.min), y],
            [x + dx, y],
          ],
          intervalStyle,
        );
      if (dy)
        strokePath(
          [
            [x, Math.max(y - dy, scales.y.min)],
            [x, y + dy],
          ],
          intervalStyle,
        );
    }
    context.setLineDash([5, 5]);
    const goalStyle = { strokeStyle: getThemeColor("green"), lineWidth: 1.5 };
    for (const { key, limit } of overlay.goals) {
      if (key === overlay.x.key)
        strokePath(
          [
            [limit, scales.y.min],
            [limit, scales.y.max],
          ],
          goalStyle,
        );
      if (key === overlay.y.key)
        strokePath(
          [
            [scales.x.min, limit],
            [scales.x.max, limit],
          ],
          goalStyle,
        );
    }
    context.restore();
  },
  afterDatasetsDraw({ ctx: context, scales, data: { overlay } }) {
    const toPixels = ({ x, y }) => [scales.x.getPixelForValue(x), scales.y.getPixelForValue(y)];
    context.save();
    Object.assign(context, { fillStyle: getThemeColor("quiet"), font: "11px system-ui, sans-serif" });
    const labelPositions = [];
    for (const datum of overlay.frontier) {
      const [x, y] = toPixels(datum);
      if (labelPositions.some(([otherX, otherY]) => Math.hypot(x - otherX, y - otherY) < MIN_LABEL_DISTANCE_PX))
        continue;
      labelPositions.push([x, y]);
      context.fillText(datum.point.concurrency ?? "", x + 9, y - 9);
    }
    if (overlay.best) {
      Object.assign(context, { strokeStyle: getThemeColor("green"), lineWidth: 2 }).beginPath();
      context.arc(...toPixels(overlay.best), 9, 0, 2 * Math.PI);
      context.stroke();
    }
    context.restore();
  },
};
