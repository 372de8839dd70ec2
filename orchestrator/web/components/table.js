import { useMemo, useState } from "preact/hooks";
import { formatNumber } from "../lib/format.js";
import { html } from "../lib/html.js";

const PAGE_SIZE = 100;
const COLLATOR = new Intl.Collator("en", { numeric: true });

/**
 * Each of `columns` is {title, renderCell(row), class, getSortKey(row)}. A column with `getSortKey` can be sorted, and
 * one with the class `optional` is hidden on a narrow screen. Rows beyond `pageSize` are shown on request.
 */
export function Table({ columns, rows, getKey, getClass, pageSize = PAGE_SIZE }) {
  const [order, setOrder] = useState(null);
  const [rowLimit, setRowLimit] = useState(pageSize);
  const sortColumn = columns.find((column) => column.title === order?.title);
  const sortedRows = useMemo(() => (sortColumn ? sortRows(rows, sortColumn, order.sign) : rows), [rows, order]);
  const renderHeader = (column) => {
    const sign = column === sortColumn ? order.sign : 0;
    const handleClick = () => setOrder({ title: column.title, sign: sign === -1 ? 1 : -1 });
    return html`
      <th class=${column.class} aria-sort=${sign ? (sign > 0 ? "ascending" : "descending") : null}>
        ${column.getSortKey ? html`<button onClick=${handleClick}>${column.title}</button>` : column.title}
      </th>
    `;
  };
  const renderRow = (row, index) => html`
    <tr key=${getKey?.(row) ?? index} class=${getClass?.(row)}>
      ${columns.map((column) => html`<td class=${column.class}>${column.renderCell(row) ?? "–"}</td>`)}
    </tr>
  `;
  return html`
    <div class="scroll">
      <table>
        <thead>
          <tr>
            ${columns.map(renderHeader)}
          </tr>
        </thead>
        <tbody>
          ${sortedRows.slice(0, rowLimit).map(renderRow)}
        </tbody>
      </table>
    </div>
    ${
      rows.length > rowLimit &&
      html`<div class="pager">
        <span class="quiet">${formatNumber(rowLimit)} of ${formatNumber(rows.length)} rows</span>
        <button onClick=${() => setRowLimit(rowLimit * 3)}>Show more</button>
      </div>`
    }
  `;
}

/** Rows without a value come last in either direction. */
function sortRows(rows, { getSortKey }, sign) {
  return rows.toSorted((rowA, rowB) => {
    const [a, b] = [getSortKey(rowA), getSortKey(rowB)];
    if (a == null || b == null) return (a == null) - (b == null);
    return sign * (typeof a === "string" ? COLLATOR.compare(a, b) : a - b);
  });
}
