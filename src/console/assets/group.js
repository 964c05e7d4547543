// One group's page: its lag over time, its stuck partitions, its offsets and its members.

import { resetOffsets } from "./changes.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { count, counted, duration, plain, seconds, short } from "./format.js";
import { LAG_COLUMNS, lagText, stateBadge } from "./groups.js";
import { live, sampleWarnings } from "./live.js";
import { pagedList } from "./table.js";
import { params, url } from "./urls.js";
import { badge, button, heading, notice, stats, tabs, topicLink } from "./widgets.js";

/** @param {LagRow} row The page of the record that the group reads next, or of the oldest. */
function nextRecordUrl({ topic, partition, committed, start }) {
  return url("/record", { topic, partition, offset: committed ?? start, group: params().group });
}

/** @type {Column<LagRow>[]} */
const OFFSET_COLUMNS = [
  { title: "Topic", sort: "topic", cell: (row) => topicLink(row.topic) },
  {
    title: "Partition",
    sort: "partition",
    cell: (row) => [h("span", {}, row.partition), row.stuck_ms !== null && badge("bad", "stuck")],
  },
  { title: "Client", minor: true, cell: (row) => plain(row.client) },
  {
    title: "Committed",
    numeric: true,
    minor: true,
    cell: (row) =>
      row.lag && row.committed !== null
        ? h("a", { href: nextRecordUrl(row), title: "The next record to read" }, row.committed)
        : plain(row.committed),
  },
  { title: "End", numeric: true, minor: true, cell: (row) => plain(row.end) },
  ...LAG_COLUMNS,
];

/** @type {Column<MemberRow>[]} */
const MEMBER_COLUMNS = [
  { title: "Client", sort: "client", cell: (member) => member.client_id },
  { title: "Host", sort: "host", cell: (member) => member.host },
  {
    title: "Member id",
    minor: true,
    cell: ({ id, instance_id }) => [h("code", {}, id), instance_id && badge("plain", instance_id)],
  },
  { title: "Assignment", minor: true, cell: (member) => member.assignment },
  {
    title: "Partitions",
    sort: "partitions",
    numeric: true,
    cell: (member) => count(member.partitions),
  },
];

/** @param {LagRow} row */
function stuckNotice(row) {
  const { topic, partition, committed, stuck_ms, lag } = row;
  const where = committed === null ? "before its first commit" : `at offset ${committed}`;
  const what = h("strong", {}, `${topic}-${partition} is stuck ${where}.`);
  const detail = ` It has not moved for ${duration(stuck_ms)}, with ${lag === null ? "records" : counted(lag, "record")} to read.`;
  const link = h("a", { class: "button", href: nextRecordUrl(row) }, "Show the record");
  return notice("bad", h("p", {}, what, detail), link);
}

/** @param {Group} reply */
function overview(reply) {
  const { group, error, lag, lag_seconds, stuck } = reply;
  const more = group.stuck - stuck.length;
  return [
    stats([
      ["State", stateBadge(group)],
      ["Kind", group.kind],
      ["Members", count(group.members)],
      ["Topics", count(group.topics)],
      ["Lag", lagText(group)],
      ["Behind by", duration(group.lag_ms)],
    ]),
    h(
      "div",
      { class: "stack tight" },
      sampleWarnings(reply),
      error !== null && notice("warn", error),
      stuck.map(stuckNotice),
      more > 0 && h("small", {}, `And ${counted(more, "more stuck partition")}, listed below.`),
    ),
    h(
      "div",
      { class: "grid" },
      chart("Lag in records", short, { points: lag }),
      chart("Lag in time", seconds, { points: lag_seconds }),
    ),
  ];
}

/** @param {PageContext} context */
export function groupPage(context) {
  const { group = "" } = params();
  const subject = { group };
  const reset = !context.session.read_only && button("Reset offsets", () => resetOffsets(group));
  const offsets = { api: "offsets", noun: "offsets", sort: "-stuck", columns: OFFSET_COLUMNS };
  const members = { api: "members", noun: "members", sort: "client", columns: MEMBER_COLUMNS };
  return [
    heading(group, h("a", { href: "/groups" }, "Groups"), reset),
    live(context, "group", () => subject, overview),
    tabs(subject, {
      Offsets: () => pagedList(context, { ...offsets, subject }),
      Members: () => pagedList(context, { ...members, subject }),
    }),
  ];
}
