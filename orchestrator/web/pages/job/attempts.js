// Cards for what happened to a job: its root cause, attempts, events and check findings.

import { useRef } from "preact/hooks";
import { Badge, Card, InlineCode } from "../../components/basics.js";
import { Table } from "../../components/table.js";
import { buildJobPath, getJson } from "../../lib/api.js";
import { formatTimeOfDay, formatTimestamp } from "../../lib/format.js";
import { useResource } from "../../lib/hooks.js";
import { html } from "../../lib/html.js";
import { getCauseLogName } from "../../lib/jobs.js";

const RETRY_TEXTS = {
  no: "A retry cannot help.",
  "same-nodes": "A retry may help.",
  "other-nodes": "A retry on other nodes may help.",
};

const EVENT_COLUMNS = [
  {
    title: "Time",
    class: "quiet mono",
    renderCell: ({ time }) => html`<span title=${formatTimestamp(time)}>${formatTimeOfDay(time)}</span>`,
  },
  { title: "Event", class: "wrap", renderCell: (event) => event.message },
];

const FINDING_COLUMNS = [
  { title: "Kind", class: "narrow", renderCell: ([kind]) => html`<${Badge} label=${kind} />` },
  { title: "What", class: "wrap", renderCell: ([, text]) => html`<${InlineCode} text=${text} />` },
];

const getLogTarget = (attempt) => ({
  attempt: attempt.number,
  log: getCauseLogName(attempt),
  line: attempt.cause?.line,
});

export function CauseCard({ job, openLog }) {
  const { cause } = job;
  // A failure during preparation belongs to no attempt.
  const attempt = job.attempts.findLast((each) => each.cause?.cause === cause.cause && each.cause.file === cause.file);
  const isCurrent = job.state === "failed";
  const title = !attempt
    ? "Root cause"
    : isCurrent
      ? `Root cause of attempt ${attempt.number}`
      : `Earlier failure, in attempt ${attempt.number}`;
  const sourceLocation = cause.file && `${cause.file.split("/").at(-1)}${cause.line ? `:${cause.line}` : ""}`;
  const isUnknown = cause.retry === "no" && cause.family === "unknown";
  const retryText = isUnknown ? "Nothing shows that a retry would help." : RETRY_TEXTS[cause.retry];
  return html`
    <${Card} title=${title} class="cause ${isCurrent ? "failed" : "cancelled"}">
      <p class="lead">${cause.cause}</p>
      ${cause.text && html`<pre>${cause.text}</pre>`}
      <p>
        ${
          sourceLocation &&
          html`<button class="link mono" disabled=${!attempt} onClick=${() => openLog(getLogTarget(attempt))}>
            ${sourceLocation}
          </button>`
        }
        <span class="quiet">${[cause.step ?? cause.role, cause.node].filter(Boolean).join(" on ")}</span>
      </p>
      ${
        isCurrent &&
        html`<p>
          <${InlineCode} text="${cause.advice} ${retryText}" />
        </p>`
      }
    <//>
  `;
}

export function AttemptsCard({ job, openLog }) {
  const columns = [
    { title: "#", renderCell: (attempt) => attempt.number },
    { title: "Slurm", class: "optional", renderCell: (attempt) => attempt.slurm_job_id },
    { title: "Nodes", class: "wrap optional", renderCell: (attempt) => attempt.nodes.join(", ") },
    { title: "Outcome", renderCell: (attempt) => attempt.outcome && html`<${Badge} label=${attempt.outcome} />` },
    { title: "Cause", class: "wrap", renderCell: (attempt) => attempt.cause?.cause },
    {
      title: "",
      renderCell: (attempt) => html`<button class="link" onClick=${() => openLog(getLogTarget(attempt))}>logs</button>`,
    },
  ];
  return html`<${Card} title="Attempts"><${Table} columns=${columns} rows=${job.attempts} /><//>`;
}

export function EventsCard({ job }) {
  const known = useRef([]);
  async function loadEvents(signal) {
    const page = await getJson(buildJobPath(job.job, "events"), { after: known.current[0]?.seq }, signal);
    if (!signal.aborted) known.current = [...page.events.toReversed(), ...known.current];
    return known.current;
  }
  const { data: events = [] } = useResource(loadEvents, [job.ended_at], job.ended_at ? null : 1);
  return html`<${Card} title="Events" class="events"
    ><${Table} columns=${EVENT_COLUMNS} rows=${events} getKey=${(event) => event.seq}
  /><//>`;
}

export function FindingsCard({ job }) {
  const rows = [
    ...job.findings.map((finding) => [
      finding.waived ? "waived" : finding.severity,
      `${finding.message} [${finding.rule}]`,
    ]),
    ...job.warnings.map((warning) => ["warning", warning]),
    ...job.unchecked.map((subject) => ["unchecked", subject]),
  ];
  return rows.length > 0 && html`<${Card} title="Checks"><${Table} columns=${FINDING_COLUMNS} rows=${rows} /><//>`;
}
