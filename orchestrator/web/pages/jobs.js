import { JobList } from "../components/job-list.js";
import { useTitle } from "../lib/hooks.js";
import { html } from "../lib/html.js";

export function JobsPage({ query }) {
  useTitle("Jobs");
  return html`<${JobList} query=${query} />`;
}
