// The list of sweeps, and one sweep with its results.

import { AccountCard } from "../components/account-card.js";
import { ActionButton } from "../components/action-button.js";
import {
  RelativeTime,
  Badge,
  Card,
  EmptyState,
  InlineCode,
  Placeholder,
  StackedBar,
  SweepLink,
} from "../components/basics.js";
import { CanaryNote } from "../components/canary-note.js";
import { JobList } from "../components/job-list.js";
import { Pager } from "../components/pager.js";
import { ResultsExplorer } from "../components/results-explorer.js";
import { createSelectionColumn } from "../components/selection.js";
import { Table } from "../components/table.js";
import { buildJobPath, getJson } from "../lib/api.js";
import { formatCount, formatGpuTime, formatNumber, formatPercent } from "../lib/format.js";
import { useResource, useTitle } from "../lib/hooks.js";
import { html } from "../lib/html.js";
import { FINAL_STATES, RETRIABLE_STATES } from "../lib/jobs.js";
import { buildRoute } from "../lib/router.js";

const SWEEP_COLUMNS = [
  createSelectionColumn("sweep"),
  { title: "Sweep", class: "optional", renderCell: (sweep) => html`<${SweepLink} id=${sweep.sweep} />` },
  {
    title: "Name",
    class: "name",
    renderCell: (sweep) => html`<a class="plain" href=${buildRoute(`sweeps/${sweep.sweep}`)}>${sweep.name}</a>`,
  },
  { title: "State", renderCell: (sweep) => html`<${StateBadges} sweep=${sweep} />` },
  { title: "Jobs", class: "rest optional", renderCell: (sweep) => html`<${StateCounts} sweep=${sweep} />` },
  { title: "Held", class: "number optional", renderCell: (sweep) => formatGpuTime(sweep.account.gpu_s) },
  { title: "Measuring", class: "number optional", renderCell: (sweep) => formatPercent(sweep.account.measuring_share) },
  {
    title: "Submitted",
    class: "quiet optional",
    renderCell: (sweep) => html`<${RelativeTime} time=${sweep.created_at} />`,
  },
];

const REFUSAL_COLUMNS = [
  { title: "Variant", class: "name", renderCell: (refusal) => refusal.variant ?? refusal.recipe },
  { title: "Reason", class: "wrap multiline", renderCell: (refusal) => html`<${InlineCode} text=${refusal.error} />` },
];

const StateBadges = ({ sweep }) => html`
  <${Badge} label=${sweep.state} />
  ${sweep.refused.length > 0 && html`<${Badge} tone="error" label="${sweep.refused.length} refused" />`}
`;

function StateCounts({ sweep }) {
  const parts = Object.entries(sweep.counts).map(([state, count]) => [state, count, `${formatNumber(count)} ${state}`]);
  return html`<div class="progress">
    <${StackedBar} parts=${parts} />${parts.map(([, , text]) => text).join(", ")}
  </div>`;
}

export function SweepsPage({ query: { cursor } }) {
  useTitle("Sweeps");
  const { data: page, error } = useResource(
    (signal) => getJson("v1/sweeps", { cursor, limit: 20 }, signal),
    [cursor],
    3,
  );
  if (!page) return html`<${Placeholder} error=${error} />`;
  return html`
    <${Card} title="Sweeps">
      ${
        page.sweeps.length
          ? html`<${Table} columns=${SWEEP_COLUMNS} rows=${page.sweeps} getKey=${(sweep) => sweep.sweep} />
              <${Pager} page=${page} cursor=${cursor} rowCount=${page.sweeps.length} noun="sweep" />`
          : html`<${EmptyState}>No sweeps yet. Jobs that are submitted together form one.<//>`
      }
    <//>
  `;
}

/** The newest job is asked, since a resumed sweep also has the jobs of earlier submissions. */
function SweepCanary({ sweep }) {
  const loadJob = (signal) => getJson(buildJobPath(sweep.jobs.at(-1)), {}, signal);
  const { data: job } = useResource(loadJob, [sweep.state], sweep.state === "running" ? 5 : null);
  return html`<${CanaryNote} canary=${job?.canary} isHeld=${"held" in sweep.counts} />`;
}

export function SweepPage({ id, query }) {
  const path = `v1/sweeps/${encodeURIComponent(id)}`;
  const { data: sweep, error } = useResource((signal) => getJson(path, {}, signal), [], 2);
  useTitle(sweep?.name ?? id, sweep?.state);
  if (!sweep) return html`<${Placeholder} error=${error} />`;
  const states = Object.keys(sweep.counts);
  return html`
    <div class="title">
      <h1>${sweep.name}</h1>
      <${StateBadges} sweep=${sweep} />
      <span class="mono quiet">${sweep.sweep}</span>
      <div class="actions">
        <${StateCounts} sweep=${sweep} />
        ${states.some((state) => RETRIABLE_STATES.includes(state)) && html`<${ActionButton} path="${path}/retry">Retry<//>`}
        ${
          states.some((state) => !FINAL_STATES.includes(state)) &&
          html`<${ActionButton} path="${path}/cancel" confirmation="Cancel every job of ${sweep.sweep}?">Cancel<//>`
        }
      </div>
    </div>
    <${SweepCanary} sweep=${sweep} />
    ${
      sweep.refused.length > 0 &&
      html`<${Card} class="cause failed" title="${formatCount(sweep.refused.length, "variant")} refused at submission">
        <${Table} columns=${REFUSAL_COLUMNS} rows=${sweep.refused} />
      <//>`
    }
    <${ResultsExplorer}
      refs=${[sweep.sweep]}
      query=${query}
      version=${sweep.ended_at}
      isLive=${sweep.state === "running"}
    />
    <${AccountCard} account=${sweep.account} />
    <${JobList} query=${query} sweep=${sweep.sweep} />
  `;
}
