// One topic's page: its figures, and tabs for records, partitions, groups and settings.

import { get } from "./api.js";
import { changeSetting, produceRecord, unsetSetting } from "./changes.js";
import { latest, sparkline } from "./chart.js";
import { h, render } from "./dom.js";
import { count, perSecond, plain, size } from "./format.js";
import { groupList } from "./groups.js";
import { live } from "./live.js";
import { recordBrowser } from "./records.js";
import { pagedList, table } from "./table.js";
import { params, url } from "./urls.js";
import { badge, button, errorNotice, heading, stats, tabs } from "./widgets.js";

/** @type {Column<PartitionRow>[]} */
export const PLACEMENT_COLUMNS = [
  {
    title: "Partition",
    sort: "partition",
    cell: ({ topic, partition }) =>
      h("a", { href: url("/topic", { topic, partition }) }, partition),
  },
  { title: "Leader", sort: "leader", cell: (row) => row.leader ?? badge("bad", "none") },
  {
    title: "Replicas",
    cell: ({ replicas, in_sync }) =>
      replicas.map((id) =>
        in_sync.includes(id) ? badge("plain", id) : badge("warn", `${id}: out of sync`),
      ),
  },
];

/** @type {Column<PartitionRow>[]} */
const PARTITION_COLUMNS = [
  ...PLACEMENT_COLUMNS,
  { title: "Start offset", numeric: true, minor: true, cell: (row) => plain(row.start) },
  { title: "End offset", sort: "end", numeric: true, minor: true, cell: (row) => plain(row.end) },
  { title: "Size", sort: "size", numeric: true, cell: (row) => size(row.size_bytes) },
];

/** @param {string} name A narrow screen breaks it after a dot. */
function breakable(name) {
  const words = name.split(/(?<=\.)/).map((word) => [word, h("wbr")]);
  return h("span", {}, words);
}

/**
 * @param {PageContext} context
 * @param {string} topic
 */
function settings({ session, signal }, topic) {
  const element = h("div", {}, h("p", { class: "empty" }, "Loading…"));
  /** @type {(label: string, change: typeof changeSetting, setting: Setting) => Child} */
  const action = (label, change, setting) => {
    const made = button(label, () => change(topic, setting, load), "small");
    made.ariaLabel = `${label} ${setting.name}`;
    return made;
  };
  /** @type {Column<Setting>[]} */
  const columns = [
    {
      title: "Setting",
      cell: ({ name, overridden }) => [
        breakable(name),
        overridden && badge("good", "set on the topic"),
      ],
    },
    {
      title: "Value",
      cell: (setting) => [h("code", {}, plain(setting.value)), h("small", {}, setting.meaning)],
    },
  ];
  /** @param {Setting} setting */
  const actions = (setting) => [
    setting.overridden ? action("Unset", unsetSetting, setting) : h("span"),
    action("Change", changeSetting, setting),
  ];
  if (!session.read_only) columns.push({ title: "Actions", numeric: true, cell: actions });
  function load() {
    get("settings", { topic }, signal)
      .then((rows) => table(columns, rows), errorNotice)
      .then((shown) => render(element, shown));
  }
  load();
  return element;
}

/** @param {Topic} reply */
function figures({ topic, rate }) {
  return stats([
    ["Partitions", count(topic.partitions)],
    ["Replicas", topic.replication_factor],
    ["Records", count(topic.records)],
    ["Size", size(topic.size_bytes)],
    ["Groups", count(topic.groups)],
    ["Written", [perSecond(latest(rate)), sparkline(rate)]],
  ]);
}

/** @param {PageContext} context */
export function topicPage(context) {
  const { topic = "" } = params();
  const subject = { topic };
  const produce = button("Produce a record", () => produceRecord(topic));
  const partitions = { api: "partitions", noun: "partitions", sort: "partition", subject };
  return [
    heading(topic, h("a", { href: "/topics" }, "Topics"), !context.session.read_only && produce),
    live(context, "topic", () => subject, figures),
    tabs(subject, {
      Records: () => recordBrowser(context, topic),
      Partitions: () => pagedList(context, { ...partitions, columns: PARTITION_COLUMNS }),
      Groups: () => groupList(context, subject),
      Settings: () => settings(context, topic),
    }),
  ];
}
