// The choice of axes, goals and price. All are kept in the route's query, so that a link reproduces the view.

import { html } from "../lib/html.js";
import { updateQuery } from "../lib/router.js";
import { Checkbox, Select } from "./basics.js";

const COST_KEY = "cost_per_million_tokens";
const TITLE_SEPARATOR = " · ";

/** Split the route's `goals`, such as "p99_ttft_ms<=2000,output_per_user>=50", into {text, key, operator, limit}. */
export function parseGoals(list = "") {
  return [...list.matchAll(/(\w+)([<>]=)([^,]+)/g)].map(([text, key, operator, limit]) => ({
    text,
    key,
    operator,
    limit: Number(limit),
  }));
}

const setGoals = (goals) => updateQuery({ goals: goals.map((goal) => goal.text).join(",") });

/** An option omits the parts that all titles share, since a model's path alone can fill the control. */
function listChartOptions(charts) {
  const partLists = charts.map(({ title }) => title.split(TITLE_SEPARATOR));
  const isDistinctive = (part) => !partLists.every((parts) => parts.includes(part));
  return charts.map(({ title }, index) => [
    title,
    partLists[index].filter(isDistinctive).join(TITLE_SEPARATOR) || title,
  ]);
}

export function ResultsControls({ view, chart, goals, query }) {
  const axisMeasures = view.measures.filter(({ key }) => key !== "score");
  const options = axisMeasures.map(({ key, title }) => [key, title]);
  const titles = new Map(options);
  const handlePriceChange = ({ target }) => updateQuery({ price: target.valueAsNumber > 0 ? target.value : null });
  return html`
    <div class="toolbar controls">
      ${
        view.charts.length > 1 &&
        html`<label
          >${view.charts.length} workloads<${Select}
            label="Model and workload"
            options=${listChartOptions(view.charts)}
            value=${chart.title}
            onChange=${(title) => updateQuery({ chart: title })}
        /></label>`
      }
      <label
        >Y<${Select} label="Y axis" options=${options} value=${view.y} onChange=${(y) => updateQuery({ y })}
      /></label>
      <label
        >X<${Select} label="X axis" options=${options} value=${view.x} onChange=${(x) => updateQuery({ x })}
      /></label>
      <${Checkbox}
        label="Log"
        checked=${query.scale === "log"}
        onChange=${(isLog) => updateQuery({ scale: isLog ? "log" : null })}
      />
      <label>
        Price/GPU-h
        <input
          type="number"
          class="price"
          min="0"
          step="any"
          defaultValue=${query.price}
          placeholder=${titles.has(COST_KEY) ? "cluster's" : "none"}
          onChange=${handlePriceChange}
        />
      </label>
      <${GoalForm} measures=${axisMeasures} goals=${goals} />
    </div>
    ${
      goals.length > 0 &&
      html`<div class="toolbar goals">
        ${goals.map(
          (goal) =>
            html`<button
              class="chip"
              title="Remove this goal"
              onClick=${() => setGoals(goals.filter((other) => other !== goal))}
            >
              ${titles.get(goal.key) ?? goal.key} ${goal.operator === "<=" ? "≤" : "≥"} ${goal.limit} ✕
            </button>`,
        )}
      </div>`
    }
  `;
}

function GoalForm({ measures, goals }) {
  function handleSubmit(event) {
    event.preventDefault();
    const { measure, limit } = event.target.elements;
    const { key, higher_is_better: isMinimum, is_share: isShare } = measures.find(({ key }) => key === measure.value);
    const text = `${key}${isMinimum ? ">=" : "<="}${limit.valueAsNumber / (isShare ? 100 : 1)}`;
    setGoals([...goals.filter((goal) => goal.key !== key), { text }]);
    limit.value = "";
  }
  const defaultFirst = measures.toSorted((a, b) => (b.key === "output_per_user") - (a.key === "output_per_user"));
  return html`
    <form class="actions" onSubmit=${handleSubmit}>
      <select name="measure" aria-label="Goal measure">
        ${defaultFirst.map(({ key, title, higher_is_better: isMinimum }) => html`<option key=${key} value=${key}>${title} ${isMinimum ? "≥" : "≤"}</option>`)}
      </select>
      <input name="limit" type="number" min="0" step="any" required aria-label="Goal limit" placeholder="Limit" />
      <button class="primary">Set goal</button>
    </form>
  `;
}
