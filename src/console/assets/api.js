// Requests to the console's server.

import { url } from "./urls.js";

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 if the console itself did not answer.
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {string} address
 * @param {RequestInit} options
 */
async function send(address, options) {
  const response = await fetch(address, options).catch((error) => {
    if (options.signal?.aborted) throw error;
    throw new ApiError("The console does not answer. Is `hayase console` still running?", 0);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({ error: response.statusText }));
  if (response.status === 401 && address !== "/api/login") dispatchEvent(new Event("loggedout"));
  throw new ApiError(body.error, response.status);
}

/**
 * @param {string} name
 * @param {Query} query
 * @param {AbortSignal} [signal]
 */
export async function get(name, query = {}, signal) {
  return (await send(url(`/api/${name}`, query), { signal })).json();
}

/**
 * @param {string} name
 * @param {object} body
 * @param {AbortSignal} [signal]
 */
export async function post(name, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const options = { method: "POST", headers, body: JSON.stringify(body), signal };
  return (await send(`/api/${name}`, options)).json();
}

/**
 * Yields each line of a reply that is a stream of JSON lines.
 * @param {string} name
 * @param {Query} query
 * @param {AbortSignal} signal
 */
export async function* stream(name, query, signal) {
  const { body } = await send(url(`/api/${name}`, query), { signal });
  const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let chunk = await reader?.read(); chunk?.value; chunk = await reader?.read()) {
    const lines = (pending + chunk.value).split("\n");
    pending = lines.pop() ?? "";
    for (const line of lines) yield JSON.parse(line);
  }
}
