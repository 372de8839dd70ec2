import { formatDuration, formatGpuTime, formatPercent } from "../lib/format.js";
import { html } from "../lib/html.js";
import { Card, FieldList, Legend, StackedBar } from "./basics.js";

const PHASE_LABELS = {
  bring_up_s: "bring-up",
  warm_up_s: "warm-up",
  measuring_s: "measuring",
  serving_s: "serving",
  teardown_s: "teardown",
  other_s: "idle",
};

export function AccountCard({ account }) {
  if (!account.held_s) return null;
  const parts = Object.entries(PHASE_LABELS).map(([key, name]) => [
    name,
    account[key],
    `${name} ${formatDuration(account[key])}`,
  ]);
  const fields = [
    ["Held", formatGpuTime(account.gpu_s)],
    ["Measuring", formatPercent(account.measuring_share)],
    ["Saved by reuse", account.saved_gpu_s > 0 && formatGpuTime(account.saved_gpu_s)],
    ["Queued", formatDuration(account.queued_s)],
    ["Preparing", formatDuration(account.preparing_s)],
  ];
  return html`
    <${Card} title="Allocation time by phase">
      <${StackedBar} parts=${parts} />
      <${Legend} entries=${parts.filter(([, seconds]) => seconds >= 0.05).map(([name, , text]) => [name, text])} />
      <${FieldList} fields=${fields} />
    <//>
  `;
}
