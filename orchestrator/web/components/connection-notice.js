import { getJson } from "../lib/api.js";
import { formatTimeOfDay, getUnixTime } from "../lib/format.js";
import { useResource } from "../lib/hooks.js";
import { html } from "../lib/html.js";
import { InlineCode } from "./basics.js";

const HEARTBEAT_INTERVAL_S = 3;
// A suspended daemon or a stalled SSH tunnel accepts a request and never responds.
const HEARTBEAT_TIMEOUT_MS = 5000;

/** Warns that the page is stale while the daemon does not respond. */
export function ConnectionNotice() {
  const { data: respondedAt, error } = useResource(sendHeartbeat, [], HEARTBEAT_INTERVAL_S);
  if (![0, 503].includes(error?.status)) return null;
  const staleness = respondedAt ? `, so this page shows the state at ${formatTimeOfDay(respondedAt)}` : "";
  const advice = "Check your SSH tunnel, or run `slurmserve daemon restart` on the login node. Running jobs continue.";
  return html`<div class="notice" role="alert">
    <${InlineCode} text="The daemon is not responding${staleness}. ${advice}" />
  </div>`;
}

async function sendHeartbeat(signal) {
  await getJson("healthz", {}, AbortSignal.any([signal, AbortSignal.timeout(HEARTBEAT_TIMEOUT_MS)]));
  return getUnixTime();
}
