// One job: its summary, root cause, results, deployment, logs and events.

import { useRef } from "preact/hooks";
import { AccountCard } from "../../components/account-card.js";
import { ActionButton } from "../../components/action-button.js";
import {
  Badge,
  Card,
  ErrorNote,
  FieldList,
  JobLink,
  Placeholder,
  StackedBar,
  SweepLink,
} from "../../components/basics.js";
import { CanaryNote } from "../../components/canary-note.js";
import { ResultsExplorer } from "../../components/results-explorer.js";
import { buildJobPath, getJson } from "../../lib/api.js";
import { formatCount, formatDuration, formatTimestamp, getUnixTime } from "../../lib/format.js";
import { useResource, useTitle } from "../../lib/hooks.js";
import { html } from "../../lib/html.js";
import { countAllPoints, countDonePoints, FINAL_STATES, formatActivity, RETRIABLE_STATES } from "../../lib/jobs.js";
import { buildRoute, updateQuery } from "../../lib/router.js";
import { AttemptsCard, CauseCard, EventsCard, FindingsCard } from "./attempts.js";
import { BringUpPhasesCard, TimelineCard, TopologyCard } from "./deployment.js";
import { LogCard } from "./log-card.js";

export function JobPage({ id, query }) {
  const { data: job, error } = useResource((signal) => getJson(buildJobPath(id), {}, signal), [], 1);
  const logSection = useRef();
  useTitle(job?.name ?? id, job?.state);
  if (!job) return html`<${Placeholder} error=${error} />`;
  function openLog({ attempt = null, log = null, line = null }) {
    updateQuery({ attempt, log, line, from: null });
    logSection.current.scrollIntoView({ block: "center" });
  }
  const progress = `${countDonePoints(job)} of ${formatCount(countAllPoints(job), "point")} done`;
  return html`
    <${JobHeading} job=${job} />
    <${ErrorNote} error=${error} />
    <${CanaryNote} canary=${job.canary} isHeld=${job.state === "held"} />
    <${SummaryCard} job=${job} />
    ${job.cause && job.state !== "succeeded" && html`<${CauseCard} job=${job} openLog=${openLog} />`}
    ${
      job.points.length > 0 &&
      html`<${ResultsExplorer}
        isOneJob
        refs=${[job.job]}
        query=${query}
        subtitle=${progress}
        version=${JSON.stringify([job.state, job.points])}
      />`
    }
    <${TopologyCard} job=${job} openLog=${openLog} />
    <div class="pair"><${TimelineCard} job=${job} /><${AccountCard} account=${job.account} /></div>
    <${BringUpPhasesCard} bringUp=${job.bring_up} />
    <div ref=${logSection}>${job.attempts.length > 0 && html`<${LogCard} job=${job} query=${query} />`}</div>
    <div class="pair">
      <${EventsCard} job=${job} />
      ${job.attempts.length > 1 && html`<${AttemptsCard} job=${job} openLog=${openLog} />`}
    </div>
    <${FindingsCard} job=${job} />
  `;
}

const JobHeading = ({ job }) => html`
  <div class="title">
    <h1>${job.name}</h1>
    <${Badge} label=${job.state} />
    ${job.rehearsal && html`<${Badge} label="rehearsal" />`}
    <span class="mono quiet" title=${job.directory}>${job.job}</span>
    <div class="actions">
      ${
        FINAL_STATES.includes(job.state) &&
        job.points.length > 0 &&
        html`<a class="button" href=${buildRoute(`history/${job.job}`)}>History</a>`
      }
      ${RETRIABLE_STATES.includes(job.state) && html`<${ActionButton} path=${buildJobPath(job.job, "retry")}>Retry<//>`}
      ${
        !FINAL_STATES.includes(job.state) &&
        html`<${ActionButton} path=${buildJobPath(job.job, "cancel")} confirmation="Cancel ${job.name}?">Cancel<//>`
      }
    </div>
  </div>
`;

function SummaryCard({ job }) {
  const hostJob = job.attempts.at(-1)?.host_job;
  const { done, total } = (job.state === "running" && job.current) || {};
  const activity = job.state === "failed" ? job.reason : formatActivity(job);
  const fields = [
    ["Recipe", html`<span title=${job.recipe}>${job.recipe.split("/").at(-1)}:${job.variant}</span>`],
    ["Cluster", job.cluster],
    ["Size", `${formatCount(job.nodes, "node")}, ${formatCount(job.gpus, "GPU")}`],
    ["Slurm job", job.slurm_job_id],
    ["Shares with", hostJob && html`<${JobLink} id=${hostJob} />`],
    ["Sweep", job.sweep && html`<${SweepLink} id=${job.sweep} />`],
    ["Tags", job.tags.join(", ")],
    ["Priority", job.priority],
    ["Submitted", formatTimestamp(job.created_at)],
    ["Time left", job.time_limit_at && !job.ended_at && formatDuration(job.time_limit_at - getUnixTime())],
    ["Endpoint", job.state === "running" && job.endpoint && html`<span class="mono">${job.endpoint}</span>`],
  ];
  return html`
    <${Card}>
      <${FieldList} fields=${fields} />
      ${
        activity &&
        html`<div class="doing">
          ${
            total > 0 &&
            html`<${StackedBar}
              parts=${[
                ["running", done],
                ["queued", total - done],
              ]}
            />`
          }${activity}
        </div>`
      }
    <//>
  `;
}
