import { formatCount, formatNumber } from "../lib/format.js";
import { html } from "../lib/html.js";
import { buildChangedRoute } from "../lib/router.js";

/** Links to the other pages of a list. `page` is the API's response for `cursor`, and has `rowCount` rows. */
export const Pager = ({ page, cursor, rowCount, noun }) => html`
  <div class="pager">
    <span class="quiet">${formatNumber(rowCount)} of ${formatCount(page.total, noun)}</span>
    ${cursor && html`<a class="button" href=${buildChangedRoute({ cursor: null })}>Newest</a>`}
    ${page.next_cursor && html`<a class="button" href=${buildChangedRoute({ cursor: page.next_cursor })}>Older</a>`}
  </div>
`;
