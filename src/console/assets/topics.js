// The list of topics.

import { createTopic } from "./changes.js";
import { count, perSecond, size } from "./format.js";
import { pagedList } from "./table.js";
import { badge, button, heading, topicLink } from "./widgets.js";

/** @param {TopicRow} topic */
function marks({ internal, leaderless, under_replicated }) {
  return [
    internal && badge("plain", "internal"),
    leaderless > 0 && badge("bad", `${count(leaderless)} leaderless`),
    under_replicated > 0 && badge("warn", `${count(under_replicated)} under-replicated`),
  ];
}

/** @type {Column<TopicRow>[]} */
const COLUMNS = [
  { title: "Topic", sort: "name", cell: (topic) => [topicLink(topic.name), marks(topic)] },
  {
    title: "Partitions",
    sort: "partitions",
    numeric: true,
    minor: true,
    cell: (topic) => count(topic.partitions),
  },
  { title: "Replicas", numeric: true, minor: true, cell: (topic) => topic.replication_factor },
  {
    title: "Records",
    sort: "records",
    numeric: true,
    minor: true,
    cell: (topic) => count(topic.records),
  },
  { title: "Size", sort: "size", numeric: true, cell: (topic) => size(topic.size_bytes) },
  { title: "Written", sort: "rate", numeric: true, cell: (topic) => perSecond(topic.rate) },
  {
    title: "Groups",
    sort: "groups",
    numeric: true,
    minor: true,
    cell: (topic) => count(topic.groups),
  },
];

/** @param {PageContext} context */
export function topicsPage(context) {
  const create = !context.session.read_only && button("Create a topic", createTopic, "primary");
  const list = { api: "topics", noun: "topics", sort: "name", columns: COLUMNS };
  return [heading("Topics", null, create), pagedList(context, list)];
}
