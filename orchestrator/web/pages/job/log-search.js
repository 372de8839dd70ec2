// Searches whole logs on the daemon, and lists the matching lines.

import { useState } from "preact/hooks";
import { Checkbox, ErrorNote, Select } from "../../components/basics.js";
import { buildJobPath, getJson } from "../../lib/api.js";
import { formatNumber } from "../../lib/format.js";
import { useResource } from "../../lib/hooks.js";
import { html, joinClasses } from "../../lib/html.js";
import { updateQuery } from "../../lib/router.js";

const SCOPES = [
  ["all", "All logs"],
  ["current", "This log"],
];

/** `attempt` and `name` identify the log that is open. */
export function LogSearch({ job, attempt, name }) {
  const [options, setOptions] = useState({ pattern: "", scope: "all", isRegex: false, matchesCase: false });
  const [search, setSearch] = useState(null);
  const changeOptions = (changes) => setOptions({ ...options, ...changes });
  function handleSubmit(event) {
    event.preventDefault();
    const { pattern, scope, isRegex, matchesCase } = options;
    const target = scope === "current" && name ? { attempt, name } : {};
    setSearch(
      pattern && { id: event.timeStamp, request: { pattern, regex: isRegex, ignore_case: !matchesCase, ...target } },
    );
  }
  function handleInput({ target: { value: pattern } }) {
    changeOptions({ pattern });
    if (!pattern) setSearch(null);
  }
  return html`
    <form class="toolbar log-search" onSubmit=${handleSubmit}>
      <input
        type="search"
        maxlength="1000"
        placeholder="Search logs"
        aria-label="Search logs"
        value=${options.pattern}
        onInput=${handleInput}
      />
      <${Select}
        label="Search scope"
        options=${SCOPES}
        value=${options.scope}
        onChange=${(scope) => changeOptions({ scope })}
      />
      <${Checkbox} label="Regex" checked=${options.isRegex} onChange=${(isRegex) => changeOptions({ isRegex })} />
      <${Checkbox}
        label="Match case"
        checked=${options.matchesCase}
        onChange=${(matchesCase) => changeOptions({ matchesCase })}
      />
      <button>Search</button>
    </form>
    ${search && html`<${MatchList} key=${search.id} job=${job} request=${search.request} />`}
  `;
}

function MatchList({ job, request }) {
  const [earlier, setEarlier] = useState({ matches: [], cursor: null });
  const [selected, setSelected] = useState(null);
  async function loadMatches(signal) {
    const page = await getJson(buildJobPath(job.job, "log-matches"), { ...request, cursor: earlier.cursor }, signal);
    return { matches: [...earlier.matches, ...page.matches], cursor: page.next_cursor };
  }
  const { data, error } = useResource(loadMatches, [earlier]);
  if (error) return html`<${ErrorNote} error=${error} />`;
  if (!data) return html`<p class="quiet match-count">Searching…</p>`;
  const { matches, cursor } = data;
  function openMatch(index) {
    const { attempt, name, line } = matches[index];
    setSelected(index);
    updateQuery({ attempt, log: name, line, from: null });
  }
  const renderMatch = ({ attempt, name, step, line, text }, index) => html`
    <button class=${joinClasses("match", index === selected && "on")} onClick=${() => openMatch(index)}>
      <span>${job.attempts.length > 1 && `attempt ${attempt} `}${step ?? name}:${line}</span>${text}
    </button>
  `;
  return html`
    <p class="quiet match-count">
      ${formatNumber(matches.length)} matching ${matches.length === 1 ? "line" : "lines"}
      ${cursor && html` so far. <button class="link" disabled=${data === earlier} onClick=${() => setEarlier(data)}>Search further</button>`}
    </p>
    ${matches.length > 0 && html`<div class="matches">${matches.map(renderMatch)}</div>`}
  `;
}
