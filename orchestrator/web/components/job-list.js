// A filtered table of jobs. It requests one page, so its cost is independent of the job count.

import { getJson } from "../lib/api.js";
import { formatNumber } from "../lib/format.js";
import { useResource } from "../lib/hooks.js";
import { html, joinClasses } from "../lib/html.js";
import { countAllPoints, countDonePoints, formatActivity } from "../lib/jobs.js";
import { buildRoute, updateQuery } from "../lib/router.js";
import { RelativeTime, Badge, Card, EmptyState, ErrorNote, JobLink, StackedBar, SweepLink } from "./basics.js";
import { Pager } from "./pager.js";
import { createSelectionColumn } from "./selection.js";
import { Table } from "./table.js";

const STATE_GROUPS = {
  all: [],
  running: ["starting", "running", "stopping"],
  waiting: ["queued", "preparing", "submitting", "pending"],
  held: ["held"],
  succeeded: ["succeeded"],
  failed: ["failed"],
  cancelled: ["cancelled"],
};

const SWEEP_COLUMN = {
  title: "Sweep",
  class: "optional",
  renderCell: (job) => job.sweep && html`<${SweepLink} id=${job.sweep} />`,
};
const COLUMNS = [
  createSelectionColumn("job"),
  { title: "Job", class: "optional", renderCell: (job) => html`<${JobLink} id=${job.job} />` },
  {
    title: "Name",
    class: "name",
    renderCell: (job) => html`
      <a class="plain" href=${buildRoute(`jobs/${job.job}`)}>${job.name}</a>
      ${job.rehearsal && html`<${Badge} label="rehearsal" />`}
    `,
  },
  { title: "State", renderCell: (job) => html`<${Badge} label=${job.state} />` },
  {
    title: "Points",
    class: "optional",
    renderCell: (job) => (countAllPoints(job) ? html`<${PointProgress} job=${job} />` : null),
  },
  { title: "Nodes", class: "number optional", renderCell: (job) => job.nodes },
  { title: "Slurm", class: "number optional", renderCell: (job) => job.slurm_job_id },
  SWEEP_COLUMN,
  {
    title: "Submitted",
    class: "quiet optional",
    renderCell: (job) => html`<${RelativeTime} time=${job.created_at} />`,
  },
  {
    title: "Detail",
    class: "quiet rest optional",
    renderCell: (job) => html`<span title=${formatActivity(job)}>${formatActivity(job)}</span>`,
  },
];

function PointProgress({ job }) {
  const parts = ["valid", "unverified", "invalid"].map((verdict) => [
    verdict,
    job.points.filter((point) => point.verdict === verdict).length,
  ]);
  parts.push(["queued", countAllPoints(job) - job.points.length]);
  return html`<div class="progress">
    <${StackedBar} parts=${parts} />${countDonePoints(job)}/${countAllPoints(job)}
  </div>`;
}

/** `query` is the route's, with `state`, `search` and `cursor`. `sweep` limits the list to that sweep's jobs. */
export function JobList({ query, sweep }) {
  const { search = "", cursor } = query;
  const group = Object.hasOwn(STATE_GROUPS, query.state) ? query.state : "all";
  const loadPage = (signal) =>
    Promise.all([
      getJson("v1/jobs", { state: STATE_GROUPS[group], search, cursor, sweep }, signal),
      getJson("v1/job-counts", { search, sweep }, signal),
    ]);
  const { data: [page, counts = {}] = [], error } = useResource(loadPage, [group, search, cursor], 2);
  const renderTab = ([name, states]) => {
    const count = (states.length ? states : Object.keys(counts)).reduce((sum, state) => sum + (counts[state] ?? 0), 0);
    const handleClick = () => updateQuery({ state: name === "all" ? null : name, cursor: null });
    return html`<button class=${joinClasses(name === group && "on")} onClick=${handleClick}>
      ${name}<small>${formatNumber(count)}</small>
    </button>`;
  };
  return html`
    <${Card} class="jobs">
      <div class="toolbar">
        <div class="tabs">${Object.entries(STATE_GROUPS).map(renderTab)}</div>
        <input
          type="search"
          placeholder="Search jobs"
          aria-label="Search jobs"
          maxlength="200"
          value=${search}
          onInput=${(event) => updateQuery({ search: event.target.value, cursor: null })}
        />
      </div>
      <${ErrorNote} error=${error} />
      ${
        page?.jobs.length > 0 &&
        html`<${Table}
            columns=${COLUMNS.filter((column) => !sweep || column !== SWEEP_COLUMN)}
            rows=${page.jobs}
            getKey=${(job) => job.job}
          />
          <${Pager} page=${page} cursor=${cursor} rowCount=${page.jobs.length} noun="job" />`
      }
      ${
        page?.jobs.length === 0 &&
        html`<${EmptyState}>
          ${search || cursor || group !== "all" ? "No job matches." : html`No jobs yet. Start one with <code>slurmserve submit RECIPE</code>.`}
        <//>`
      }
    <//>
  `;
}
