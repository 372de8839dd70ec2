// Buttons that send a request, and the notice that shows its error.

import { useState } from "preact/hooks";
import { ApiError, downloadFile, postJson } from "../lib/api.js";
import { refreshAll } from "../lib/hooks.js";
import { html } from "../lib/html.js";
import { session } from "../lib/session.js";
import { Store, useStore } from "../lib/store.js";
import { InlineCode } from "./basics.js";

export const actionError = new Store(null);

/** A button that is disabled until the promise of `action()` settles. */
function AsyncButton({ action, class: className, children }) {
  const [isBusy, setBusy] = useState(false);
  async function handleClick(event) {
    // The second click of a double click can land on another button, which has moved under the pointer.
    if (event.detail > 1) return;
    actionError.set(null);
    setBusy(true);
    try {
      await action();
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      actionError.set(error.message);
    } finally {
      setBusy(false);
    }
  }
  return html`<button class=${className} disabled=${isBusy} onClick=${handleClick}>${children}</button>`;
}

/** Posts `body` to `path` after an optional `confirmation`, and reloads the view. A read-only token hides it. */
export function ActionButton({ path, body, confirmation, children }) {
  async function postAndRefresh() {
    if (confirmation && !confirm(confirmation)) return;
    await postJson(path, body).finally(refreshAll);
  }
  const { mayWrite } = useStore(session);
  return mayWrite && html`<${AsyncButton} class=${confirmation && "danger"} action=${postAndRefresh}>${children}<//>`;
}

export const DownloadButton = ({ path, query, fileName, children }) =>
  html`<${AsyncButton} action=${() => downloadFile(path, query, fileName)}>${children}<//>`;

export function ActionNotice() {
  const message = useStore(actionError);
  return (
    message &&
    html`<div class="notice" role="alert">
      <${InlineCode} text=${message} /> <button class="link" onClick=${() => actionError.set(null)}>Dismiss</button>
    </div>`
  );
}
