// The forms of the changes that the console can make.

import { changeDialog } from "./dialog.js";
import { h } from "./dom.js";
import { navigate, url } from "./urls.js";
import { field, input, select } from "./widgets.js";

/**
 * @param {string} name
 * @param {number} min
 * @param {string} placeholder
 */
function numberInput(name, min, placeholder) {
  return input(name, { type: "number", min, placeholder });
}

/**
 * @param {string} name
 * @param {number} rows
 * @param {string} [placeholder]
 */
function textArea(name, rows, placeholder) {
  return h("textarea", { name, rows, placeholder, spellcheck: "false", autocapitalize: "off" });
}

/** @param {Child[]} fields */
function sideBySide(...fields) {
  return h("div", { class: "pair" }, fields);
}

/** @param {string} text */
function optionalNumber(text) {
  return text === "" ? null : Number(text);
}

export function createTopic() {
  changeDialog({
    title: "Create the topic",
    api: "create-topic",
    fields: [
      field("Name", input("topic", { required: true })),
      sideBySide(
        field("Partitions", numberInput("partitions", 1, "Default")),
        field("Replication factor", numberInput("replicas", 1, "Default")),
      ),
      field("Settings", textArea("settings", 3, "retention.ms=7d"), "One NAME=VALUE on a line."),
    ],
    request: ({ topic, partitions, replicas, settings }) => ({
      topic: topic.trim(),
      partitions: optionalNumber(partitions),
      replication_factor: optionalNumber(replicas),
      settings,
    }),
    onDone: ({ topic }) => navigate(url("/topic", { topic: topic.trim() })),
  });
}

/**
 * @param {string} topic
 * @param {Setting} setting
 * @param {() => void} onDone
 */
export function changeSetting(topic, { name, value }, onDone) {
  const hint = "Times and sizes may have units, such as 1d or 10GiB.";
  changeDialog({
    title: "Change the setting",
    api: "alter-setting",
    fields: [field(name, input("value", { value }), hint)],
    request: (values) => ({ topic, name, value: values.value }),
    onDone,
  });
}

/**
 * @param {string} topic
 * @param {Setting} setting
 * @param {() => void} onDone
 */
export function unsetSetting(topic, { name }, onDone) {
  const request = () => ({ topic, name, value: null });
  changeDialog({ title: "Use the default", api: "alter-setting", fields: [], request, onDone });
}

/** @param {string} topic */
export function produceRecord(topic) {
  const tombstone = h("input", { type: "checkbox", name: "tombstone" });
  const value = textArea("value", 6);
  tombstone.onchange = () => value.toggleAttribute("disabled", tombstone.checked);
  changeDialog({
    title: "Produce the record",
    api: "produce",
    fields: [
      sideBySide(
        field("Key", input("key", { placeholder: "None" })),
        field("Partition", numberInput("partition", 0, "By the key")),
      ),
      field("Value", value),
      h("label", { class: "check" }, tombstone, "A null value (tombstone)"),
      field("Headers", textArea("headers", 2), "One NAME=VALUE on a line."),
    ],
    request: (values) => ({
      topic,
      partition: optionalNumber(values.partition),
      key: values.key || null,
      value: tombstone.checked ? null : value.value,
      headers: values.headers,
    }),
    onDone: () => navigate(url("/topic", { topic })),
  });
}

/** @param {string} group */
export function resetOffsets(group) {
  const targets = { start: "The start", end: "The end", offset: "An offset", time: "A time" };
  const [target, from] = [select("target", targets), input("from", { required: true })];
  const fromField = field("Offset or time", from, "Such as 1200, 15m or 2026-01-31T12:00Z.");
  target.onchange = () => {
    from.disabled = fromField.hidden = ["start", "end"].includes(target.value);
  };
  target.dispatchEvent(new Event("change"));
  changeDialog({
    title: "Reset the offsets",
    api: "reset-offsets",
    fields: [
      sideBySide(
        field("Topic", input("topic", { placeholder: "All of the group's" })),
        field("Partition", numberInput("partition", 0, "All")),
      ),
      sideBySide(field("Move to", target), fromField),
    ],
    request: (values) => ({
      group,
      topic: values.topic.trim() || null,
      partition: optionalNumber(values.partition),
      target: values.target,
      from: values.from,
    }),
  });
}

/**
 * @param {string} group
 * @param {string} topic
 * @param {KafkaRecord} record
 */
export function skipRecord(group, topic, { partition, offset }) {
  const from = String(BigInt(offset) + 1n);
  changeDialog({
    title: "Skip the record",
    api: "reset-offsets",
    fields: [],
    request: () => ({ group, topic, partition, target: "offset", from }),
    onDone: () => navigate(url("/group", { group })),
  });
}
