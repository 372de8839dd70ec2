// Draws the charts of the HTML report, which inlines this file after `lib/plot.js`.

const PANEL_KEYS = [
  "p50_ttft_ms",
  "p99_ttft_ms",
  "p50_tpot_ms",
  "p99_tpot_ms",
  "p50_e2el_ms",
  "p99_e2el_ms",
  "joules_per_token",
];

const { view, goals } = JSON.parse(document.querySelector("#data").textContent);
const findMeasure = (key) => view.measures.find((measure) => measure.key === key);
const appendElement = (parent, tag, properties) =>
  parent.appendChild(Object.assign(document.createElement(tag), properties));

function drawChart(parent, chart, options) {
  const label = `${options.y.title} against ${options.x.title}`;
  const canvas = appendElement(appendElement(parent, "div", { className: "chart" }), "canvas", {
    role: "img",
    ariaLabel: label,
  });
  new Chart(canvas, createScatterConfig(chart, { measures: view.measures, goals, ...options }));
}

function drawSection(section, chart) {
  const rows = section.querySelectorAll("tr.point");
  const colors = assignColors(chart);
  chart.points.forEach(
    ({ name }, index) => colors.has(name) && rows[index].querySelector(".dot").classList.add(colors.get(name)),
  );
  function revealRow(point) {
    section.querySelector(".is-selected")?.classList.remove("is-selected");
    const row = rows[chart.points.indexOf(point)];
    row.classList.add("is-selected");
    row.scrollIntoView({ block: "center" });
  }
  const [plot, panels] = [section.querySelector(".plot"), section.querySelector(".panels")];
  drawChart(plot, chart, { x: findMeasure(view.x), y: findMeasure(view.y), showsFrontier: true, onSelect: revealRow });
  const legend = appendElement(plot, "div", { className: "legend" });
  for (const [className, text] of listLegendEntries(chart, goals.length > 0)) {
    const entry = appendElement(legend, "span");
    appendElement(entry, "i", { className });
    entry.append(text);
  }
  for (const y of PANEL_KEYS.filter((key) =>
    chart.points.some((point) => point.concurrency && key in point.values),
  ).map(findMeasure)) {
    drawChart(panels, chart, { x: CONCURRENCY, y, isLogarithmic: true, onSelect: revealRow });
  }
}

document.querySelectorAll("section.results").forEach((section, index) => drawSection(section, view.charts[index]));
