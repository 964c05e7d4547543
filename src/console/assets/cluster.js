// The cluster's page: health, rates, brokers, and the load of each shard.

import { chart } from "./chart.js";
import { h } from "./dom.js";
import { count, counted, perSecond, plain, seconds, short, size } from "./format.js";
import { GROUP_COLUMNS } from "./groups.js";
import { live, sampleWarnings } from "./live.js";
import { table } from "./table.js";
import { PLACEMENT_COLUMNS } from "./topic.js";
import { badge, heading, notice, section, stats, topicLink } from "./widgets.js";

/** @type {Column<Broker>[]} */
const BROKER_COLUMNS = [
  { title: "Id", cell: (broker) => broker.id },
  { title: "Address", cell: (broker) => plain(broker.address) },
  { title: "Rack", minor: true, cell: (broker) => plain(broker.rack) },
  {
    title: "State",
    cell: ({ live: isLive, controller }) => [
      isLive ? badge("good", "live") : badge("bad", "down"),
      controller && badge("plain", "controller"),
    ],
  },
  { title: "Leaders", numeric: true, minor: true, cell: (broker) => count(broker.leaders) },
  { title: "Replicas", numeric: true, minor: true, cell: (broker) => count(broker.replicas) },
];

/** @param {BrokerMetrics["shards"][number]} shard */
function shardLoad({ shard, load, connections, replicas }) {
  const meter = { low: 0.6, high: 0.85, optimum: 0, "aria-label": `Load of shard ${shard}` };
  return h(
    "li",
    {},
    h("span", {}, `Shard ${shard}`),
    h("meter", { ...meter, value: load ?? 0 }),
    h("strong", {}, load === null ? plain(load) : `${Math.round(load * 100)}%`),
    h("small", {}, `${counted(replicas, "replica")}, ${counted(connections, "connection")}`),
  );
}

/** @param {BrokerMetrics} broker */
function brokerMetrics({ address, error, shards, bytes_in, bytes_out, sync_mean, sync_p99 }) {
  const title = `Metrics of ${address}`;
  if (error !== null) return section(title, notice("warn", error));
  const load = h(
    "figure",
    { class: "card chart" },
    h("figcaption", {}, "CPU load"),
    h("ul", { class: "shards" }, shards.map(shardLoad)),
  );
  const traffic = [
    { name: "in", points: bytes_in },
    { name: "out", points: bytes_out },
  ];
  const syncs = [
    { name: "mean", points: sync_mean },
    { name: "p99", points: sync_p99 },
  ];
  const charts = [chart("Bytes/s", size, ...traffic), chart("Sync latency", seconds, ...syncs)];
  return section(title, h("div", { class: "grid" }, load, charts));
}

/** @param {Cluster} cluster */
function health({ problems, sample }) {
  if (sample.error !== null) return badge("plain", "Unknown");
  return problems.length === 0 ? badge("good", "Healthy") : badge("bad", "Degraded");
}

/** @param {Cluster} cluster */
function draw(cluster) {
  const { problems, troubled, stuck, metrics } = cluster;
  /** @type {Column<PartitionRow>} */
  const topic = { title: "Topic", cell: (row) => topicLink(row.topic) };
  const allStuck = h("a", { href: "/groups" }, `All ${count(stuck.total)} stuck groups`);
  return [
    stats([
      ["Health", health(cluster)],
      ["Brokers", count(cluster.brokers.length)],
      ["Topics", h("a", { href: "/topics" }, count(cluster.topics))],
      ["Partitions", count(cluster.partitions)],
      ["Groups", h("a", { href: "/groups" }, count(cluster.groups))],
      ["Size", size(cluster.size_bytes)],
    ]),
    h(
      "div",
      { class: "stack tight" },
      problems.length > 0 && notice("bad", `The cluster has ${problems.join(", ")}.`),
      troubled.length > 0 && table([topic, ...PLACEMENT_COLUMNS], troubled),
      sampleWarnings(cluster),
    ),
    h(
      "div",
      {},
      stuck.total > 0 &&
        section(
          "Stuck groups",
          table(GROUP_COLUMNS, stuck.rows),
          stuck.total > stuck.rows.length && allStuck,
        ),
    ),
    h(
      "div",
      { class: "grid" },
      chart("Records written", perSecond, { points: cluster.rate }),
      chart("Lag of all groups, in records", short, { points: cluster.lag }),
    ),
    section("Brokers", table(BROKER_COLUMNS, cluster.brokers)),
    metrics?.map(brokerMetrics),
    h(
      "small",
      {},
      `Cluster ${plain(cluster.id || null)}. `,
      metrics === null && "The brokers' metrics need Describe on the cluster.",
      metrics?.length === 0 && "For shard load and sync latency, start the console with --metrics.",
    ),
  ];
}

/** @param {PageContext} context */
export function clusterPage(context) {
  return [heading("Cluster", null), live(context, "cluster", () => ({}), draw)];
}
