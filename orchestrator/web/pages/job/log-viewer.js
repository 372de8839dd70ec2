// A window of whole lines of one log. Each response replaces the window, so lines of two files are never joined.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { InlineCode, Note } from "../../components/basics.js";
import { buildJobPath, getJson } from "../../lib/api.js";
import { formatBytes, formatCount, formatNumber } from "../../lib/format.js";
import { useResource } from "../../lib/hooks.js";
import { html, joinClasses } from "../../lib/html.js";
import { updateQuery } from "../../lib/router.js";

const LINE_COUNT = 500;
const CONTEXT_LINE_COUNT = 15;
const BOTTOM_TOLERANCE_PX = 40;

const parseLineNumber = (text) => (/^[1-9]\d{0,14}$/.test(text) ? Number(text) : null);

const describeMissingLine = (line, lineCount) =>
  `There is no line ${formatNumber(line)}${lineCount ? `: the log has ${formatCount(lineCount, "line")}` : ""}. Its end is shown.`;

/** `query.line` is the line to mark, and `query.from` the first line. With neither, the viewer follows the end. */
export function LogViewer({ jobId, attempt, name, query }) {
  const markedLine = parseLineNumber(query.line);
  const firstLine = parseLineNumber(query.from) ?? (markedLine && Math.max(markedLine - CONTEXT_LINE_COUNT, 1));
  const isFollowing = firstLine === null;
  // A window no longer changes once the attempt has ended and the daemon has counted the lines.
  const [isFinal, setFinal] = useState(false);
  // The window that was on display when the user scrolled up while following.
  const [pausedWindow, setPausedWindow] = useState(null);
  const box = useRef();
  const scrollsToEnd = useRef(false);

  async function loadWindow(signal) {
    const request = { attempt: attempt.number, line: firstLine, count: LINE_COUNT };
    const response = await getJson(buildJobPath(jobId, "log-lines", name), request, signal);
    setFinal(response.has_ended && response.first_line !== null);
    return { ...response, requestedLine: firstLine, markedLine };
  }
  const { data, error } = useResource(loadWindow, [firstLine, markedLine], isFinal ? null : 1);
  const view =
    pausedWindow?.requestedLine === firstLine && pausedWindow.markedLine === markedLine ? pausedWindow : data;
  const lastLine = view?.first_line && view.first_line + view.lines.length - 1;
  const requestedLine = view?.markedLine ?? view?.requestedLine;
  const isBeyondEnd = view?.is_tail && requestedLine > Math.max(lastLine, 1);
  const showsEnd = view?.requestedLine === null || isBeyondEnd;

  useLayoutEffect(() => {
    if (!box.current || !view) return;
    const mark = box.current.querySelector(".marked");
    const isAtEnd = showsEnd || scrollsToEnd.current;
    box.current.scrollTop = mark
      ? mark.offsetTop - box.current.clientHeight / 2
      : isAtEnd
        ? box.current.scrollHeight
        : 0;
  }, [view?.requestedLine, view?.markedLine, showsEnd && view]);

  function handleScroll({ target }) {
    const isAtBottom = target.scrollHeight - target.scrollTop - target.clientHeight < BOTTOM_TOLERANCE_PX;
    setPausedWindow(showsEnd && !isAtBottom ? view : null);
  }
  function moveWindow(changes, { toEnd = false } = {}) {
    scrollsToEnd.current = toEnd;
    setPausedWindow(null);
    updateQuery({ attempt: attempt.number, log: name, line: null, from: null, ...changes });
  }
  function handleLineSubmit(event) {
    event.preventDefault();
    moveWindow({ line: event.target.elements.line.value });
  }
  const renderLine = (text, index) => {
    const number = view.first_line && view.first_line + index;
    return html`<div
      key=${number ?? index}
      data-line=${number}
      class=${number && number === view.markedLine ? "marked" : null}
    >
      ${text}
    </div>`;
  };

  if (error?.status > 0) return html`<${Note}><${InlineCode} text=${error.message} /><//>`;
  const range =
    view?.first_line && view.lines.length > 0 && `lines ${formatNumber(view.first_line)}–${formatNumber(lastLine)}`;
  return html`
    <div class="toolbar">
      <span class="quiet position"
        >${[`attempt ${attempt.number}`, range, view && formatBytes(view.size)].filter(Boolean).join(" · ")}</span
      >
      <div class="actions">
        <form onSubmit=${handleLineSubmit}>
          <input name="line" type="number" min="1" required placeholder="Go to line" aria-label="Go to line" />
        </form>
        <button onClick=${() => moveWindow({ from: 1 })}>Start</button>
        <button
          disabled=${!(view?.first_line > 1)}
          onClick=${() => moveWindow({ from: Math.max(view.first_line - LINE_COUNT, 1) }, { toEnd: true })}
        >
          Earlier
        </button>
        <button disabled=${!view || view.is_tail} onClick=${() => moveWindow({ from: lastLine + 1 })}>Later</button>
        <button
          class=${joinClasses(isFollowing && !pausedWindow && "on")}
          onClick=${() => moveWindow({ attempt: query.attempt })}
        >
          Follow
        </button>
      </div>
    </div>
    ${isBeyondEnd && html`<${Note}>${describeMissingLine(requestedLine, lastLine)}<//>`}
    <div class="log" tabindex="0" ref=${box} onScroll=${handleScroll}>${view?.lines.map(renderLine)}</div>
  `;
}
