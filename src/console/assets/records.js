// A topic's records: a range or a search in pages, or a live tail.

import { get, post, stream } from "./api.js";
import { h, render } from "./dom.js";
import { count, counted, size, timestamp } from "./format.js";
import { inline, recordParts } from "./record.js";
import { navigate, params, url } from "./urls.js";
import { button, errorNotice, field, form, input, notice, select } from "./widgets.js";

const MODES = {
  newest: "Newest",
  oldest: "Oldest",
  offset: "From an offset",
  time: "From a time",
  tail: "Live tail",
};
/** @type {Record<string, string | undefined>} */
const FROM_EXAMPLES = { offset: "1200", time: "15m or 2026-01-31T12:00Z" };
const TITLES = ["Partition", "Offset", "Time (UTC)", "Key", "Value", "Size"];
const MAX_TAIL_ROWS = 500;

/**
 * A line that unfolds to the whole record.
 * @param {string} topic
 * @param {KafkaRecord} record
 */
function row(topic, record) {
  const { partition, offset, key, value } = record;
  const cells = [partition, offset, timestamp(record.timestamp_ms), inline(key), inline(value)];
  const summary = [...cells, size(value?.size ?? null)].map((cell) => h("span", {}, cell));
  const body = h("div", { class: "record" });
  const place = { topic, partition, offset };
  const link = h(
    "a",
    { href: url("/record", { ...place, group: params().group }) },
    "This record's own page",
  );
  /** @param {KafkaRecord} whole */
  const show = (whole) => body.replaceChildren(h("div", {}, recordParts(topic, whole)), link);
  const ontoggle = () => {
    if (body.hasChildNodes()) return;
    show(record);
    if (key?.truncated || value?.truncated || record.header_count > record.headers.length) {
      get("record", place).then(
        (whole) => whole.offset === offset && show(whole),
        (error) => body.append(errorNotice(error)),
      );
    }
  };
  return h("details", { ontoggle }, h("summary", {}, summary), body);
}

/** @param {string} topic */
function controls(topic) {
  const given = params();
  const mode = select("mode", MODES, given.mode);
  mode.id = "mode";
  const from = input("from", { id: "from", value: given.from, required: true });
  const limits = { type: "number", min: 1, max: 500, placeholder: 50 };
  const limit = input("limit", { id: "limit", value: given.limit, ...limits });
  const [fromField, limitField] = [field("From", from), field("Records", limit)];
  mode.onchange = () => {
    from.placeholder = FROM_EXAMPLES[mode.value] ?? "";
    from.disabled = fromField.hidden = from.placeholder === "";
    limit.disabled = limitField.hidden = mode.value === "tail";
  };
  mode.dispatchEvent(new Event("change"));
  const partition = { id: "partition", type: "number", min: 0, placeholder: "All" };
  const search = { id: "search", type: "search", placeholder: "Text in a key, value or header" };
  return form(
    "toolbar",
    (values) => navigate(url("/topic", { topic, ...values, group: given.group })),
    field("Show", mode),
    fromField,
    field("Partition", input("partition", { ...partition, value: given.partition })),
    limitField,
    field("Search", input("search", { ...search, value: given.search })),
    h("button", { id: "read", class: "primary" }, "Read"),
  );
}

/** @typedef {{topic: string, rows: Element, status: Element, signal: AbortSignal}} RecordList */

/**
 * Adds one page of records to the list, and offers the next.
 * @param {RecordList} list
 * @param {Element} footer
 * @param {Scan["resume"]} resume
 * @param {number} scannedBefore
 */
async function readPage(list, footer, resume = null, scannedBefore = 0) {
  const { topic, rows, status, signal } = list;
  const { mode = "newest", from, partition, limit, search } = params();
  const number = (/** @type {string | undefined} */ text) => (text ? Number(text) : null);
  const numbers = { partition: number(partition), limit: number(limit) };
  render(status, search ? "Searching…" : "Reading…");
  render(footer);
  try {
    /** @type {Scan} */
    const scan = await post("records", { topic, mode, from, search, resume, ...numbers }, signal);
    const added = scan.records.map((record) => row(topic, record));
    rows.append(...added);
    if (resume) added[0]?.querySelector("summary")?.focus();
    const scanned = scannedBefore + scan.scanned;
    const shown = counted(rows.childElementCount, "record");
    render(status, search ? `${shown} found in ${count(scanned)} read.` : `${shown}.`);
    const more = search
      ? "Search further"
      : `Show ${mode === "newest" ? "older" : "newer"} records`;
    render(
      footer,
      scan.notes.map((note) => notice("warn", note)),
      scan.resume && button(more, () => readPage(list, footer, scan.resume, scanned)),
    );
  } catch (error) {
    const retry = button("Try again", () => readPage(list, footer, resume, scannedBefore));
    render(status);
    render(footer, errorNotice(error), retry);
  }
}

/**
 * Adds records to the top of the list as they are written.
 * @param {RecordList} list
 */
async function tail({ topic, rows, status, signal }) {
  const { partition, search } = params();
  const stopper = new AbortController();
  const either = AbortSignal.any([signal, stopper.signal]);
  /** @type {Child} */
  let ending = "The tail has ended.";
  try {
    for await (const line of stream("tail", { topic, partition, search }, either)) {
      const { records, scanned, omitted, obstacle } = /** @type {TailUpdate} */ (line);
      rows.prepend(...records.map((record) => row(topic, record)).reverse());
      while (rows.childElementCount > MAX_TAIL_ROWS) rows.lastElementChild?.remove();
      const left = omitted > 0 ? ` ${count(omitted)} came too fast to be shown.` : "";
      const text = h("span", { class: "pulse" }, `Live: ${counted(scanned, "new record")}.${left}`);
      const stop = button("Stop", () => stopper.abort(), "small");
      render(status, text, stop, obstacle && notice("warn", obstacle));
    }
  } catch (error) {
    ending = either.aborted ? "The tail is stopped." : errorNotice(error);
  }
  const again = () => navigate(location.pathname + location.search);
  render(status, h("span", {}, ending), button("Start again", again, "small"));
}

/**
 * @param {PageContext} context
 * @param {string} topic
 */
export function recordBrowser({ signal }, topic) {
  const [rows, status] = [h("div", { class: "rows" }), h("div", { class: "status" })];
  const footer = h("div", { class: "stack tight" });
  const list = { topic, rows, status, signal };
  if (params().mode === "tail") tail(list);
  else readPage(list, footer);
  const titles = TITLES.map((title) => h("span", {}, title));
  const head = h("div", { class: "titles", "aria-hidden": "true" }, titles);
  const card = h("div", { class: "card records" }, head, rows);
  return h("div", { class: "stack tight" }, controls(topic), status, card, footer);
}
