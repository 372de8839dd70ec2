// The page frame: navigation, sign-in and the daemon's status. `pages/index.js` lists the views.

import { render } from "preact";
import { useErrorBoundary } from "preact/hooks";
import { ActionNotice, actionError } from "./components/action-button.js";
import { Note } from "./components/basics.js";
import { ConnectionNotice } from "./components/connection-notice.js";
import { SelectionBar } from "./components/selection.js";
import { getJson } from "./lib/api.js";
import { formatCount } from "./lib/format.js";
import { useResource } from "./lib/hooks.js";
import { html, joinClasses } from "./lib/html.js";
import { buildRoute, openCurrentRoute, route } from "./lib/router.js";
import { confirmSession, session, signIn, signOut } from "./lib/session.js";
import { useStore } from "./lib/store.js";
import { SECTIONS } from "./pages/index.js";
import { SignInPage } from "./pages/sign-in.js";

const ICON_URL = import.meta.resolve("./icon.svg");

function App() {
  const { token, problem } = useStore(session);
  const { path, section: name, id, query } = useStore(route);
  const section = SECTIONS.find((each) => each.name === name) ?? SECTIONS[0];
  const View = (id && section.DetailPage) || section.Page;
  return html`
    <header>
      <a class="brand" href="#/jobs"><img src=${ICON_URL} alt="" width="22" height="22" />slurmserve</a>
      <nav>
        ${SECTIONS.filter((each) => each.title).map(
          (each) =>
            html`<a class=${joinClasses(each === section && "on")} href=${buildRoute(each.name)}>${each.title}</a>`,
        )}
      </nav>
      ${token && html`<${DaemonStatus} key=${token} />`}
    </header>
    <div class="notices">${token && html`<${ConnectionNotice} />`}<${ActionNotice} /></div>
    <main>
      ${
        token
          ? html`<${ErrorBoundary} key=${`${token} ${path}`}><${View} id=${id} query=${query} /><//>`
          : html`<${SignInPage} problem=${problem} />`
      }
    </main>
    ${token && html`<${SelectionBar} />`}
  `;
}

function ErrorBoundary({ children }) {
  const [error] = useErrorBoundary((thrown) => reportError(thrown));
  return error ? html`<${Note} tone="error">This view cannot be displayed: ${error.message}<//>` : children;
}

function DaemonStatus() {
  const { data: daemon } = useResource(loadDaemonInfo, [], 30);
  const files = daemon?.damaged_files ?? [];
  const details = files.map((file) => `${file.path} ${file.problem}. ${file.hint}`).join("\n");
  return html`
    <div id="daemon">
      ${files.length > 0 && html`<strong title=${details}>${formatCount(files.length, "damaged file")}</strong>`}
      ${daemon && html`<span>v${daemon.version}${!daemon.may_write && " · read-only"}</span>`}
      <button class="link" onClick=${() => signOut()}>Sign out</button>
    </div>
  `;
}

async function loadDaemonInfo(signal) {
  const daemon = await getJson("v1/daemon", {}, signal);
  confirmSession(daemon.may_write);
  return daemon;
}

function handleNavigation() {
  if (location.hash.startsWith("#token=")) {
    signIn(location.hash);
    history.replaceState(null, "", location.pathname);
  }
  actionError.set(null);
  openCurrentRoute();
}

addEventListener("hashchange", handleNavigation);
handleNavigation();
render(html`<${App} />`, document.querySelector("#app"));
