// Facts derived from the API's job objects.

import { formatTimestamp } from "./format.js";

export const FINAL_STATES = ["succeeded", "failed", "cancelled"];
export const RETRIABLE_STATES = ["failed", "cancelled", "held"];

/** An invalid point, such as one that a cancel interrupted, is not done: a retry runs it again. */
export const countDonePoints = (job) => job.points.filter((point) => point.verdict !== "invalid").length;
export const countAllPoints = (job) => Math.max(job.planned_points, job.points.length);

/** Return one line with the job's current stage, its wait reason or its failure cause. */
export function formatActivity(job) {
  if (job.state === "failed" && job.cause) return job.cause.cause;
  if (job.state === "running" && job.current) {
    const { point, stage, done, total } = job.current;
    return `${point}: ${stage}${total ? ` ${done}/${total}` : ""}`;
  }
  if (job.state === "starting" && job.waiting_for.length) return `waiting for ${job.waiting_for.join(", ")}`;
  if (job.state === "pending" && job.expected_start_at) {
    return `${job.reason}; Slurm expects a start at ${formatTimestamp(job.expected_start_at)}`;
  }
  return job.reason;
}

/** Return the name under which the API serves the log with the cause of `attempt`, or null. */
export function getCauseLogName({ cause, logs, directory }) {
  if (!cause?.file) return cause?.step ?? null;
  const parent = [logs, directory].find((path) => cause.file.startsWith(`${path}/`));
  return parent ? cause.file.slice(parent.length + 1) : cause.file.split("/").at(-1);
}
