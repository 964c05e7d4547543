// Keeps a part of a page up to date, and shows when the cluster or the console is out of reach.

import { ApiError, get } from "./api.js";
import { byId, h, render } from "./dom.js";
import { clock } from "./format.js";
import { errorNotice, notice } from "./widgets.js";

const MIN_PAUSE_MS = 500;

/**
 * @param {string | null} title Null clears the banner.
 * @param {Child} [detail]
 */
export function showOutage(title, detail) {
  document.body.classList.toggle("stale", title !== null);
  render(byId("connection"), title && h("p", {}, h("strong", {}, title), " ", detail));
}

/** Makes every live part ask again at once, as after a change. */
export function refreshAll() {
  dispatchEvent(new Event("refresh"));
}

/**
 * Returns an element that shows `draw` of an API reply, and asks again while the page is visible.
 * @template {Sampled} Reply
 * @param {PageContext} context
 * @param {string} name
 * @param {() => Query} query
 * @param {(reply: Reply) => Child} draw
 */
export function live({ session, signal }, name, query, draw) {
  const element = h("div", { class: "stack" }, h("p", { class: "empty" }, "Loading…"));
  let timer = 0;
  let latest = 0;
  /** @type {Reply | null} */
  let shown = null;

  /** @param {Reply} reply */
  function show(reply) {
    const { error, at_ms } = reply.sample;
    const detail = `This is how it was at ${clock(at_ms)}. Retrying: ${error}`;
    showOutage(error === null ? null : "The cluster is out of reach.", detail);
    render(element, draw(reply));
    shown = reply;
  }

  /** @param {unknown} error */
  function showFailure(error) {
    if (error instanceof ApiError && [0, 503].includes(error.status)) {
      const what = error.status === 0 ? "console" : "cluster";
      showOutage(`The ${what} is out of reach.`, `Retrying: ${error.message}`);
      const stale = shown && { ...shown, sample: { ...shown.sample, error: error.message } };
      render(element, stale ? draw(stale) : h("p", { class: "empty" }, `Waiting for the ${what}…`));
    } else if (error instanceof ApiError && error.status === 504) {
      render(element, h("p", { class: "empty" }, `Reading the cluster: ${error.message}…`));
    } else {
      showOutage(null);
      render(element, errorNotice(error));
    }
  }

  async function refresh() {
    clearTimeout(timer);
    const request = ++latest;
    const outcome = await get(name, query(), signal).then(
      (reply) => () => show(reply),
      (error) => () => showFailure(error),
    );
    if (signal.aborted || request !== latest) return;
    outcome();
    const pause = Math.max(session.refresh_ms, MIN_PAUSE_MS);
    timer = setTimeout(() => document.hidden || refresh(), pause);
  }

  addEventListener("refresh", refresh, { signal });
  document.addEventListener("visibilitychange", () => document.hidden || refresh(), { signal });
  signal.addEventListener("abort", () => clearTimeout(timer));
  refresh();
  return element;
}

/** @param {Sampled} reply What the last sample could not find out. */
export function sampleWarnings({ sample }) {
  return sample.warnings.map((warning) => notice("warn", warning));
}
