// The jobs and sweeps that are selected for a comparison. The selection is kept across views.

import { html } from "../lib/html.js";
import { buildRoute } from "../lib/router.js";
import { Store, useStore } from "../lib/store.js";

/** Up to two of {id, createdAt}. */
const selection = new Store([]);

function SelectionCheckbox({ id, createdAt }) {
  const selected = useStore(selection);
  const others = selected.filter((item) => item.id !== id);
  const isSelected = others.length < selected.length;
  const handleChange = () => selection.set(isSelected ? others : [...others.slice(-1), { id, createdAt }]);
  return html`<input type="checkbox" aria-label="Select ${id}" checked=${isSelected} onChange=${handleChange} />`;
}

/** Return a table column of checkboxes. `idKey` is the row's property that holds its id. */
export const createSelectionColumn = (idKey) => ({
  title: "",
  class: "narrow",
  renderCell: (row) => html`<${SelectionCheckbox} id=${row[idKey]} createdAt=${row.created_at} />`,
});

export function SelectionBar() {
  const [a, b] = useStore(selection)
    .toSorted((first, second) => first.createdAt - second.createdAt)
    .map((item) => item.id);
  const clearSelection = () => selection.set([]);
  return (
    a &&
    html`<div class="selection-bar">
      <span class="mono">${a}${b && ` → ${b}`}</span>
      ${
        b
          ? html`<a
              class="button primary"
              href=${buildRoute("compare", { a, b })}
              onClick=${() => setTimeout(clearSelection)}
              >Compare</a
            >`
          : html`<span class="quiet">Select a second job or sweep to compare.</span>`
      }
      <button onClick=${clearSelection}>Deselect</button>
    </div>`
  );
}
