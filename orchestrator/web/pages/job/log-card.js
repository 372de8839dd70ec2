// The choice of attempt and log, with the search and the viewer. The choice is kept in the route's query.

import { DownloadButton } from "../../components/action-button.js";
import { Card, EmptyState, ErrorNote, Note, Select } from "../../components/basics.js";
import { buildJobPath, getJson } from "../../lib/api.js";
import { useResource } from "../../lib/hooks.js";
import { html } from "../../lib/html.js";
import { getCauseLogName } from "../../lib/jobs.js";
import { updateQuery } from "../../lib/router.js";
import { LogSearch } from "./log-search.js";
import { LogViewer } from "./log-viewer.js";

const SUPERVISOR_LOG = "supervisor.log";

/** Without `query.attempt`, the card follows the latest attempt. */
export function LogCard({ job, query }) {
  const attempt = job.attempts.find(({ number }) => number === Number(query.attempt)) ?? job.attempts.at(-1);
  const loadFiles = async (signal) => ({
    number: attempt.number,
    hasEnded: Boolean(attempt.outcome),
    files: await getJson(buildJobPath(job.job, "logs"), { attempt: attempt.number }, signal),
  });
  const { data: listing, error } = useResource(loadFiles, [attempt.number], attempt.outcome ? null : 2);
  const isListed = listing?.number === attempt.number;
  // Steps come first, then the supervisor's files and the results.
  const files = isListed ? listing.files.toSorted((a, b) => !a.step - !b.step) : [];
  const findFile = (name) => name && files.find((file) => [file.step, file.name].includes(name));
  const workerNames = job.steps.filter((step) => step.worker != null).map((step) => step.name);
  const defaultNames = [getCauseLogName(attempt), ...workerNames, ...files.map((file) => file.step), SUPERVISOR_LOG];
  const file = query.log ? findFile(query.log) : defaultNames.map(findFile).find(Boolean);
  const name = isListed && (file?.name ?? query.log);
  const options = files.map((each) => [each.name, each.step ?? each.name]);
  if (name && !file) options.unshift([name, name]);
  const wereLogsRemoved =
    isListed && listing.hasEnded && attempt.started_at && !findFile(SUPERVISOR_LOG) && !workerNames.some(findFile);
  const selectLog = (changes) => updateQuery({ line: null, from: null, ...changes });
  const actions = html`
    ${
      job.attempts.length > 1 &&
      html`<${Select}
        label="Attempt"
        options=${job.attempts.map(({ number }) => [number, `attempt ${number}`])}
        value=${attempt.number}
        onChange=${(number) => selectLog({ attempt: number })}
      />`
    }
    ${options.length > 0 && html`<${Select} label="Log" options=${options} value=${name} onChange=${(log) => selectLog({ log })} />`}
    ${
      file &&
      html`<${DownloadButton}
        path=${buildJobPath(job.job, "log-files", name)}
        query=${{ attempt: attempt.number }}
        fileName=${name.split("/").at(-1)}
        >Download<//
      >`
    }
  `;
  return html`
    <${Card} title="Logs" actions=${actions} class="logs">
      <${ErrorNote} error=${error} />
      ${
        wereLogsRemoved &&
        html`<${Note}
          >The serving logs of this attempt were removed. <code>slurmserve gc</code> removes them, and keeps the
          results.<//
        >`
      }
      <${LogSearch} job=${job} attempt=${attempt.number} name=${name} />
      ${
        name
          ? html`<${LogViewer}
              key="${attempt.number} ${name}"
              jobId=${job.job}
              attempt=${attempt}
              name=${name}
              query=${query}
            />`
          : isListed && !wereLogsRemoved && html`<${EmptyState}>This attempt has written no log.<//>`
      }
    <//>
  `;
}
