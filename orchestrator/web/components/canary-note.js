import { formatCount, formatGpuTime } from "../lib/format.js";
import { html } from "../lib/html.js";
import { Note } from "./basics.js";

const TONES = { running: "running", passed: "valid", failed: "error" };

/** Shows the verdict of a submission's canary. `canary` is that of any of its jobs, and may be null. */
export function CanaryNote({ canary, isHeld }) {
  if (!canary) return null;
  const { baseline, verdict, findings, max_regression: limit, other_point_count: otherCount } = canary;
  const points = formatCount(Object.values(canary.points).flat().length, "point");
  const others = formatCount(otherCount, "other point");
  const saving = canary.other_gpu_s ? ` In the baseline, the ${others} took ${formatGpuTime(canary.other_gpu_s)}.` : "";
  const consequence = {
    running: `The ${others} will run if it passes.`,
    passed: "",
    failed: isHeld ? `Retry runs the points that it held back.${saving}` : "",
  }[verdict];
  const text = `${points} against ${baseline}, with a limit of ${limit}%. ${consequence}`;
  return html`
    <${Note} tone=${TONES[verdict]}>
      <b>Canary ${verdict}: </b>${text}${findings.map((finding) => html`<small class="below">${finding}</small>`)}
    <//>
  `;
}
