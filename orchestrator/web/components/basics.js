// Small presentational components.

import { formatAge, formatTimestamp } from "../lib/format.js";
import { html, joinClasses } from "../lib/html.js";
import { buildRoute } from "../lib/router.js";

export const Card = ({ title, subtitle, actions, class: className, children }) => html`
  <section class=${joinClasses("card", className)}>
    ${
      title &&
      html`<div class="card-title">
        <h2>${title}${subtitle && html`<small>${subtitle}</small>`}</h2>
        ${actions && html`<div class="actions">${actions}</div>`}
      </div>`
    }
    ${children}
  </section>
`;

export const Badge = ({ label, tone = label }) => html`<span class="badge ${tone}">${label}</span>`;
export const EmptyState = ({ children }) => html`<p class="empty">${children}</p>`;
export const RelativeTime = ({ time }) => html`<span title=${formatTimestamp(time)}>${formatAge(time)}</span>`;
export const JobLink = ({ id }) => html`<a class="mono" href=${buildRoute(`jobs/${id}`)}>${id}</a>`;
export const SweepLink = ({ id }) => html`<a class="mono" href=${buildRoute(`sweeps/${id}`)}>${id}</a>`;

/** `tone` is a class that sets a color: `warning`, `error` or `valid`. */
export const Note = ({ tone = "warning", children }) =>
  html`<p class="note ${tone}" role=${tone === "error" ? "alert" : null}>${children}</p>`;

/** Shows `text` with each part between backticks as code. */
export const InlineCode = ({ text = "" }) =>
  text.split("`").map((part, index) => (index % 2 ? html`<code>${part}</code>` : part));

/** Shows the error of a `useResource` result. A lost connection has a notice of its own. */
export const ErrorNote = ({ error }) =>
  error?.status > 0 && html`<${Note} tone="error"><${InlineCode} text=${error.message} /><//>`;

/** Stands in for a view whose data has not loaded. */
export const Placeholder = ({ error }) =>
  error?.status > 0 ? html`<${ErrorNote} error=${error} />` : html`<${EmptyState}>Loading…<//>`;

/** `fields` is a list of [name, value]. Empty values are omitted. */
export const FieldList = ({ fields }) => html`
  <dl>
    ${fields
      .filter(([, value]) => value)
      .map(
        ([name, value]) =>
          html`<div key=${name}>
            <dt>${name}</dt>
            <dd>${value}</dd>
          </div>`,
      )}
  </dl>
`;

/** A bar with a segment for each [tone, amount, tooltip] in `parts`. Its full width is `total`, or else their sum. */
export function StackedBar({ parts, total = parts.reduce((sum, [, amount]) => sum + amount, 0) }) {
  return html`
    <div class="split">
      ${parts
        .filter(([, amount]) => amount > 0)
        .map(
          ([tone, amount, title]) =>
            html`<i class=${tone} title=${title} style=${{ width: `${(100 * amount) / total}%` }} />`,
        )}
    </div>
  `;
}

/** `entries` is a list of [tone, text]. */
export const Legend = ({ entries }) =>
  html`<div class="legend">${entries.map(([tone, text]) => html`<span><i class=${tone} />${text}</span>`)}</div>`;

/** `options` is a list of [value, text]. `onChange` receives the value. */
export const Select = ({ label, options, value, onChange }) => html`
  <select aria-label=${label} value=${value} onChange=${(event) => onChange(event.target.value)}>
    ${options.map(([key, text]) => html`<option key=${key} value=${key}>${text}</option>`)}
  </select>
`;

export const Checkbox = ({ label, checked, onChange }) => html`
  <label
    ><input type="checkbox" checked=${checked} onChange=${(event) => onChange(event.target.checked)} />${label}</label
  >
`;
