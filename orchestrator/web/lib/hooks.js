// Hooks that load data and set the window's title.

import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import { ApiError } from "./api.js";

const RETRY_INTERVAL_S = 2;
// A slow request is repeated less often, so that the page of a large sweep does not keep the daemon busy.
const IDLE_RATIO = 5;
const MAX_SLOWED_INTERVAL_S = 10;
const pollers = new Set();

/** Reload every polled resource now, and resolve when all have loaded. */
export const refreshAll = () => Promise.all([...pollers].map((pollResource) => pollResource()));

/**
 * Call `load(signal)` now, whenever `dependencies` change, and `intervalS` after each response while the tab is
 * visible. Without `intervalS`, only a failed connection is repeated.
 *
 * Returns {data, error}. `data` is the latest successful result, and is kept while the next one loads.
 */
export function useResource(load, dependencies, intervalS = null) {
  const [state, setState] = useState({});
  useLayoutEffect(() => {
    let controller, timer;
    const stopPolling = () => (clearTimeout(timer), controller?.abort());
    async function pollResource() {
      stopPolling();
      const { signal } = (controller = new AbortController());
      let delayS = intervalS;
      try {
        const startedAt = performance.now();
        const data = await load(signal);
        delayS &&= Math.max(
          delayS,
          Math.min((IDLE_RATIO * (performance.now() - startedAt)) / 1000, MAX_SLOWED_INTERVAL_S),
        );
        if (!signal.aborted) setState({ data });
      } catch (error) {
        if (!(error instanceof ApiError)) throw error;
        if (!signal.aborted) setState(({ data }) => ({ data, error }));
        if ([0, 429, 503].includes(error.status)) delayS = RETRY_INTERVAL_S;
      }
      if (delayS && !signal.aborted) timer = setTimeout(() => document.hidden || pollResource(), delayS * 1000);
    }
    pollers.add(pollResource);
    pollResource();
    return () => (pollers.delete(pollResource), stopPolling());
  }, [...dependencies, intervalS]);
  return state;
}

export function useTitle(...parts) {
  const title = [...parts, "slurmserve"].filter(Boolean).join(" · ");
  useEffect(() => void (document.title = title), [title]);
}

document.addEventListener("visibilitychange", () => document.hidden || refreshAll());
