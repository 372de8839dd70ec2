import { useLayoutEffect, useRef } from "preact/hooks";
import { html } from "../lib/html.js";
import { Store, useStore } from "../lib/store.js";

const darkSchemeQuery = matchMedia("(prefers-color-scheme: dark)");
const isDarkScheme = new Store(darkSchemeQuery.matches);
darkSchemeQuery.addEventListener("change", (event) => isDarkScheme.set(event.matches));

/**
 * Draws the Chart.js configuration that `createConfig()` returns, again whenever `dependencies` or the color scheme
 * change. `label` describes the chart to a screen reader.
 */
export function ChartCanvas({ createConfig, dependencies, label, class: className = "" }) {
  const canvas = useRef();
  const chart = useRef();
  const isDark = useStore(isDarkScheme);
  useLayoutEffect(() => {
    const config = createConfig();
    if (chart.current) Object.assign(chart.current, { data: config.data, options: config.options }).update();
    else chart.current = new Chart(canvas.current, config);
  }, [...dependencies, isDark]);
  useLayoutEffect(() => () => chart.current?.destroy(), []);
  return html`<div class="chart ${className}"><canvas ref=${canvas} role="img" aria-label=${label} /></div>`;
}
