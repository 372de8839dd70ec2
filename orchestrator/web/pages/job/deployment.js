// Cards for a deployment's steps: their placement and state, and where the bring-up's time went.

import { Badge, Card, InlineCode, Legend, StackedBar } from "../../components/basics.js";
import { formatBytes, formatCount, formatDuration, getUnixTime } from "../../lib/format.js";
import { html } from "../../lib/html.js";

// In the order of a bring-up, each with its color and label.
const BRING_UP_PHASES = {
  container: ["series-8", "container"],
  waiting: ["cancelled", "waiting"],
  imports: ["series-3", "imports"],
  init: ["series-4", "distributed init"],
  weights: ["series-0", "weights"],
  compile: ["series-1", "compile"],
  graph_capture: ["series-5", "graph capture"],
  registration: ["series-2", "registration"],
  unknown: ["", "unknown"],
};

const getRoleTone = (step) => (["prefill", "decode", "agg"].includes(step.role) ? step.role : "infra");

export function TopologyCard({ job, openLog }) {
  if (!job.steps.length) return null;
  const placements = job.steps.flatMap((step) => step.nodes.map((node) => ({ node, step })));
  const nodes = [...Map.groupBy(placements, ({ node }) => node)].sort(([a], [b]) =>
    a.localeCompare(b, "en", { numeric: true }),
  );
  return html`
    <${Card} title="Topology">
      <div class="nodes">
        ${nodes.map(([name, group]) => html`<${NodeBox} key=${name} name=${name} steps=${group.map(({ step }) => step)} gpuCount=${job.gpus / job.nodes} openLog=${openLog} />`)}
      </div>
    <//>
  `;
}

function NodeBox({ name, steps, gpuCount, openLog }) {
  const gpus = Array.from({ length: gpuCount }, (_, index) => {
    const owner = steps.find((step) => step.gpus.includes(index));
    return html`<i class=${owner && getRoleTone(owner)} title="GPU ${index}: ${owner?.name ?? "unused"}" />`;
  });
  return html`
    <div class="node">
      <div class="node-name">
        <b>${name}</b>
        <div class="gpus">${gpus}</div>
      </div>
      ${steps.map((step) => html`<${StepRow} key=${step.name} step=${step} openLog=${openLog} />`)}
    </div>
  `;
}

function StepRow({ step, openLog }) {
  const isActive = step.state === "starting" || step.state === "ready";
  const health = [
    (isActive && step.phase) || step.state,
    step.state === "failed" && step.status != null && `exit ${step.status}`,
    step.restarts > 0 && formatCount(step.restarts, "restart"),
  ];
  return html`
    <button
      class="step is-${step.state}"
      title="Show the log of ${step.name}"
      onClick=${() => openLog({ log: step.name })}
    >
      <i /><span>${step.name}</span><small>${health.filter(Boolean).join(", ")}</small>
    </button>
  `;
}

export function TimelineCard({ job }) {
  const attempt = job.attempts.at(-1);
  const getEndTime = (step) => step.ready_at ?? step.ended_at ?? attempt.ended_at ?? getUnixTime();
  // Benchmark steps run long after bring-up and would compress its time axis, so they are excluded.
  const readyAt = attempt?.spans.findLast((span) => span.kind === "bring-up")?.end ?? Infinity;
  const steps = job.steps.filter((step) => step.role !== "client" && step.started_at && step.started_at <= readyAt);
  if (!steps.length) return null;
  const start = Math.min(...steps.map((step) => step.started_at));
  const totalSeconds = Math.max(...steps.map(getEndTime)) - start || 1;
  const renderStep = (step) => {
    const seconds = getEndTime(step) - step.started_at;
    const style = {
      left: `${(100 * (step.started_at - start)) / totalSeconds}%`,
      width: `${(100 * seconds) / totalSeconds}%`,
    };
    const tone = !step.ready_at && step.state === "failed" ? "failed" : getRoleTone(step);
    return html`
      <span>${step.name}</span>
      <div class="track"><i class=${tone} style=${style} /></div>
      <span class="number quiet">${formatDuration(seconds)}</span>
    `;
  };
  return html`
    <${Card}
      title=${attempt.reused ? "Bring-up, done for an earlier job" : "Bring-up"}
      subtitle=${formatDuration(totalSeconds)}
    >
      <div class="timeline">${steps.map(renderStep)}</div>
    <//>
  `;
}

export function BringUpPhasesCard({ bringUp }) {
  if (!bringUp?.workers.length) return null;
  const { workers } = bringUp;
  const longestSeconds = Math.max(...workers.map((worker) => worker.total_s));
  const slowest = workers.find((worker) => worker.step === bringUp.slowest_step);
  const phases = Object.entries(BRING_UP_PHASES).filter(([phase]) => workers.some((worker) => worker.phase_s[phase]));
  const describePhase = (worker, phase, label) =>
    worker?.phase_s[phase] ? `${label} ${formatDuration(worker.phase_s[phase])}` : label;
  const renderWorker = (worker) => html`
    <span title=${worker.nodes.join(", ")}
      >${worker.step}${workers.length > 1 && worker === slowest && html`<${Badge} tone="warning" label="slowest" />`}</span
    >
    <${StackedBar}
      total=${longestSeconds}
      parts=${phases.map(([phase, [tone, label]]) => [tone, worker.phase_s[phase], describePhase(worker, phase, label)])}
    />
    <span class="number quiet">${formatDuration(worker.total_s)}</span>
  `;
  const remarks = [
    ...bringUp.weight_prefetches.map(
      ({ node, state, read_bytes: size, error }) =>
        `Weight prefetch on ${node}: ${error || `${state}, ${formatBytes(size)} read`}`,
    ),
    ...bringUp.compile_caches.map(
      ({ node, state, reason }) => `Compile cache on ${node}: ${state}${reason ? ` (${reason})` : ""}`,
    ),
  ];
  return html`
    <${Card}
      title="Worker bring-up by phase"
      subtitle=${slowest && `the legend has the times of ${slowest.step}`}
      class="phases"
    >
      <div class="timeline">${workers.map(renderWorker)}</div>
      <${Legend} entries=${phases.map(([phase, [tone, label]]) => [tone, describePhase(slowest, phase, label)])} />
      ${bringUp.advice.map((text) => html`<p><${InlineCode} text=${text} /></p>`)}
      ${
        remarks.length > 0 &&
        html`<details>
          <summary class="quiet">Caches on each node</summary>
          ${remarks.map((text) => html`<p class="remark">${text}</p>`)}
        </details>`
      }
    <//>
  `;
}
