// REST requests. The token is sent in a header, never in a cookie, which rules out cross-site request forgery.

import { buildQueryString } from "./router.js";
import { session, signOut } from "./session.js";

export class ApiError extends Error {
  constructor(status, { what, hint }) {
    super(`${what[0].toUpperCase()}${what.slice(1)}. ${hint}`.trim());
    this.status = status;
  }
}

/** Return a successful response, or throw ApiError. Its `status` is 0 if the daemon did not respond. */
async function sendRequest(path, query = {}, options = {}) {
  const { token } = session.value;
  const headers = { authorization: `Bearer ${encodeURIComponent(token)}`, "content-type": "application/json" };
  const response = await fetch(path + buildQueryString(query), { headers, ...options }).catch(throwConnectionError);
  if (response.ok) return response;
  if (response.status === 401 && token === session.value.token) {
    signOut("The daemon rejected the token. It is mistyped, expired or revoked, or belongs to another daemon.");
  }
  throw new ApiError(response.status, (await readJson(response)).error);
}

function throwConnectionError() {
  throw new ApiError(0, { what: "the daemon did not respond", hint: "" });
}

const readJson = (response) => response.json().catch(throwConnectionError);

export const getJson = async (path, query, signal) => readJson(await sendRequest(path, query, { signal }));

export const postJson = async (path, body) =>
  readJson(await sendRequest(path, {}, { method: "POST", body: JSON.stringify(body) }));

export async function downloadFile(path, query, fileName) {
  const blob = await (await sendRequest(path, query)).blob().catch(throwConnectionError);
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: fileName });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export const buildJobPath = (...parts) => `v1/jobs/${parts.map(encodeURIComponent).join("/")}`;
