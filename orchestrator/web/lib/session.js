// The token. Each tab has its own, so a link opened in one tab does not change the permissions of another.

import { Store } from "./store.js";

const STORAGE_KEY = "slurmserve-token";

/** `token` is null while signed out, and `problem` then says why. `mayWrite` is set once the daemon has replied. */
export const session = new Store({ token: sessionStorage.getItem(STORAGE_KEY) ?? localStorage.getItem(STORAGE_KEY) });

/** `text` is a token, or the address that `slurmserve ui` prints. */
export function signIn(text) {
  session.set({ token: text.match(/#token=([^&\s]+)/)?.[1] ?? text.trim() });
}

/** Store the token once the daemon has accepted it. New tabs get it too, unless it would replace a full token. */
export function confirmSession(mayWrite) {
  const { token } = session.value;
  if (!token || session.value.mayWrite === mayWrite) return;
  sessionStorage.setItem(STORAGE_KEY, token);
  if (mayWrite || !localStorage.getItem(STORAGE_KEY)) localStorage.setItem(STORAGE_KEY, token);
  session.set({ token, mayWrite });
}

export function signOut(problem = null) {
  if (localStorage.getItem(STORAGE_KEY) === session.value.token) localStorage.removeItem(STORAGE_KEY);
  // The empty value keeps a reload from adopting the token of another tab.
  sessionStorage.setItem(STORAGE_KEY, "");
  session.set({ token: null, problem });
}
