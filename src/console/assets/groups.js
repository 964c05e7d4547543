// The list of groups: all of them, or those that read one topic.

import { sparkline } from "./chart.js";
import { count, duration } from "./format.js";
import { pagedList } from "./table.js";
import { badge, groupLink, heading } from "./widgets.js";

/** @param {GroupRow} group */
export function stateBadge({ state }) {
  if (state === "Stable") return badge("good", state);
  return badge(state === "Empty" ? "plain" : "warn", state);
}

/** @param {{lag: number | null, unknown?: number}} row */
export function lagText({ lag, unknown }) {
  return lag !== null && unknown ? `≥ ${count(lag)}` : count(lag);
}

/** @type {Column<{lag: number | null, lag_ms: number | null, unknown?: number}>[]} */
export const LAG_COLUMNS = [
  { title: "Lag", sort: "lag", numeric: true, cell: lagText },
  { title: "Behind by", sort: "time", numeric: true, cell: (row) => duration(row.lag_ms) },
];

/** @type {Column<GroupRow>[]} */
export const GROUP_COLUMNS = [
  {
    title: "Group",
    sort: "id",
    cell: ({ id, stuck }) => [groupLink(id), stuck > 0 && badge("bad", `${count(stuck)} stuck`)],
  },
  { title: "Kind", sort: "kind", minor: true, cell: (group) => group.kind },
  { title: "State", sort: "state", minor: true, cell: stateBadge },
  {
    title: "Members",
    sort: "members",
    numeric: true,
    minor: true,
    cell: (group) => count(group.members),
  },
  ...LAG_COLUMNS,
  { title: "Trend", numeric: true, minor: true, cell: (group) => sparkline(group.trend) },
];

/**
 * Stuck groups come first, until the user chooses an order.
 * @param {PageContext} context
 * @param {Query} [subject]
 */
export function groupList(context, subject) {
  const list = { api: "groups", noun: "groups", sort: "-stuck", columns: GROUP_COLUMNS };
  return pagedList(context, { ...list, subject });
}

/** @param {PageContext} context */
export function groupsPage(context) {
  return [heading("Groups", null), groupList(context)];
}
