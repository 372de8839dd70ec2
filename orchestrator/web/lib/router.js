// The route is the URL fragment `#/section/id?query`. Each history entry keeps its scroll position.

import { Store } from "./store.js";

const SCROLL_RESTORE_TIMEOUT_MS = 5000;
const scrollPositions = new Map();
let entryId;
let resizeObserver;

export const route = new Store(null);

export function buildQueryString(query) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((item) => [name, item]));
  const search = String(new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")));
  return search && `?${search}`;
}

export const buildRoute = (path, query = {}) => `#/${path}${buildQueryString(query)}`;

/** Return the address of the current view with `changes` applied to its query. Null removes a parameter. */
export const buildChangedRoute = (changes) => buildRoute(route.value.path, { ...route.value.query, ...changes });

/** Change the query without adding a history entry. */
export function updateQuery(changes) {
  history.replaceState(history.state, "", buildChangedRoute(changes));
  route.set(parseRoute());
}

function parseRoute() {
  const [, path = "", search] = location.hash.match(/^#\/([^?]*)(.*)/) ?? [];
  const [section, id] = path.split("/");
  if (!section) {
    const defaultSection = location.pathname.endsWith("/docs") ? "api" : "jobs";
    return { path: defaultSection, section: defaultSection, query: {} };
  }
  return { path, section, id, query: Object.fromEntries(new URLSearchParams(search)) };
}

/** Scroll to `top` as soon as the view, which loads its data asynchronously, is tall enough. */
function restoreScrollPosition(top) {
  resizeObserver?.disconnect();
  const observer = (resizeObserver = new ResizeObserver(() => {
    scrollTo({ top });
    if (scrollY >= top - 1) observer.disconnect();
  }));
  // The previous view stays in the document until Preact renders in a microtask.
  setTimeout(() => observer.observe(document.body));
  setTimeout(() => observer.disconnect(), SCROLL_RESTORE_TIMEOUT_MS);
}

export function openCurrentRoute() {
  if (!history.state) history.replaceState({ id: Math.random() }, "");
  entryId = history.state.id;
  restoreScrollPosition(scrollPositions.get(entryId) ?? 0);
  route.set(parseRoute());
}

history.scrollRestoration = "manual";
for (const type of ["scroll", "click"]) addEventListener(type, () => scrollPositions.set(entryId, scrollY), true);
