// One record in full: the view that lists unfold, and the record's own page.

import { get } from "./api.js";
import { skipRecord } from "./changes.js";
import { h, render } from "./dom.js";
import { counted, size, timestamp } from "./format.js";
import { jsonProblem, prettyJson } from "./json.js";
import { params, url } from "./urls.js";
import {
  badge,
  button,
  errorNotice,
  groupLink,
  heading,
  notice,
  stats,
  topicLink,
} from "./widgets.js";

const LINE_LETTERS = 300;

/** @param {Bytes | null} bytes Their start, for one line. */
export function inline(bytes) {
  if (bytes === null) return h("i", {}, "null");
  if (bytes.size === 0) return h("i", {}, "empty");
  const text = bytes.text ?? bytes.hex ?? "";
  const isCut = bytes.truncated || text.length > LINE_LETTERS;
  return [bytes.hex && h("i", {}, "hex "), text.slice(0, LINE_LETTERS), isCut && "…"];
}

/** @param {string} hex Lines of an offset, 16 bytes, and those bytes as ASCII. */
function hexDump(hex) {
  const lines = (hex.match(/.{1,32}/g) ?? []).map((line, index) => {
    const pairs = line.match(/../g) ?? [];
    const letters = String.fromCharCode(...pairs.map((pair) => Number.parseInt(pair, 16)));
    const offset = (index * 16).toString(16).padStart(4, "0");
    return `${offset}  ${pairs.join(" ").padEnd(47)}  ${letters.replace(/[^ -~]/g, ".")}`;
  });
  return lines.join("\n");
}

/**
 * @param {Bytes} bytes
 * @returns {{kind: string, content: Child, problem?: string | null}}
 */
function decode({ text, hex, truncated }) {
  if (text === undefined) return { kind: "binary", content: hexDump(hex ?? "") };
  if (truncated || !/^\s*[{[]/.test(text)) return { kind: "text", content: text };
  const problem = jsonProblem(text);
  if (problem !== null) return { kind: "text", content: text, problem };
  return { kind: "JSON", content: prettyJson(text) };
}

/**
 * @param {"Key" | "Value"} title
 * @param {Bytes | null} bytes
 * @param {Query} place
 */
function part(title, bytes, place) {
  if (bytes === null) return h("div", { class: "part" }, h("h3", {}, title), h("i", {}, "null"));
  const { kind, content, problem } = decode(bytes);
  const href = url("/api/download", { ...place, part: title.toLowerCase() });
  return [
    h(
      "div",
      { class: "part" },
      h("h3", {}, title),
      badge("plain", `${kind}, ${size(bytes.size)}`),
      bytes.truncated && badge("warn", "only the start is shown"),
      h("a", { href, download: true }, `Download the ${title.toLowerCase()}`),
    ),
    problem && notice("warn", `This looks like JSON, but is not valid: ${problem}`),
    bytes.size > 0 && h("pre", { class: kind, tabindex: 0 }, content),
  ];
}

/** @param {KafkaRecord} record */
function headers({ headers: shown, header_count }) {
  if (header_count === 0) return null;
  const left = header_count - shown.length;
  const pairs = shown.map(({ name, value }) => [
    h("dt", {}, inline(name)),
    h("dd", {}, inline(value)),
  ]);
  return [
    h("div", { class: "part" }, h("h3", {}, "Headers")),
    h("dl", { class: "headers" }, pairs),
    left > 0 && h("small", {}, `And ${counted(left, "more header")}.`),
  ];
}

/**
 * @param {string} topic
 * @param {KafkaRecord} record
 */
export function recordParts(topic, record) {
  const place = { topic, partition: record.partition, offset: record.offset };
  return [part("Key", record.key, place), part("Value", record.value, place), headers(record)];
}

/**
 * The first record at or after an offset. With a group, it offers to move that group past it.
 * @param {PageContext} context
 */
export function recordPage({ session, signal }) {
  const { topic = "", partition = "", offset, group } = params();
  const content = h("div", { class: "stack" }, h("p", { class: "empty" }, "Loading…"));
  /** @param {KafkaRecord} record */
  const draw = (record) => [
    record.offset !== offset &&
      notice("warn", `There is no record at offset ${offset}. This is the next one.`),
    group !== undefined &&
      notice(
        "plain",
        h("p", {}, "Is this the record that stops ", groupLink(group), "?"),
        !session.read_only &&
          button("Skip this record", () => skipRecord(group, topic, record), "primary"),
      ),
    stats([
      ["Partition", record.partition],
      ["Offset", record.offset],
      ["Time (UTC)", h("span", { class: "long" }, timestamp(record.timestamp_ms))],
    ]),
    h("div", { class: "card record" }, recordParts(topic, record)),
  ];
  get("record", { topic, partition, offset }, signal)
    .then(draw, errorNotice)
    .then((shown) => render(content, shown));
  const onward = url("/topic", { topic, partition, mode: "offset", from: offset, group });
  const action = h("a", { class: "button", href: onward }, "Records from here on");
  return [heading(`Record ${offset} of ${topic}-${partition}`, topicLink(topic), action), content];
}
