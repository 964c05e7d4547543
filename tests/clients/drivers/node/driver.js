// The driver for KafkaJS. ../README.md describes its command line.
const { randomUUID } = require("node:crypto");
const { readFileSync, writeSync } = require("node:fs");
const { CompressionTypes, Kafka, logLevel } = require("kafkajs");

const [verb, broker, topic, ...rest] = process.argv.slice(2);
const options = Object.fromEntries(rest.map((option) => option.split("=")));
const { ca, identity, mechanism, user: username, password } = options;
const pem = (file) => file && readFileSync(file);
const kafka = new Kafka({
  brokers: [broker],
  ssl: ca && { ca: pem(ca), cert: pem(identity), key: pem(identity) },
  sasl: mechanism && { mechanism, username, password },
  logLevel: logLevel.WARN,
  logCreator: () => (entry) => console.error(entry.log),
  retry: { initialRetryTime: 100, maxRetryTime: 1000, retries: 60 },
});

const field = (text) => (text === "NULL" ? null : text);
const text = (field) => (field === null ? "NULL" : field.toString());
const print = (...fields) => writeSync(1, fields.join("\t") + "\n");

async function write() {
  const lines = readFileSync(0, "utf8").split("\n").slice(0, -1);
  const messages = lines.map((line) => {
    const [timestamp, key, value, headers] = line.split("\t");
    const pairs = headers.split(",").filter(Boolean).map((pair) => pair.split("="));
    return {
      partition: Number(options.partition),
      timestamp: Number(timestamp),
      key: field(key),
      value: field(value),
      headers: Object.fromEntries(pairs.map(([name, value]) => [name, field(value)])),
    };
  });
  const compression = { none: CompressionTypes.None, gzip: CompressionTypes.GZIP }[options.codec];
  const producer = kafka.producer();
  await producer.connect();
  await producer.send({ topic, messages, compression });
  await producer.disconnect();
}

async function consume(consumer, afterRecord) {
  await consumer.connect();
  await consumer.subscribe({ topic, fromBeginning: true });
  await consumer.run({
    eachMessage: async ({ partition, message: m }) => {
      const headers = Object.entries(m.headers).map(([name, value]) => `${name}=${text(value)}`);
      print("record", partition, m.offset, m.timestamp, text(m.key), text(m.value), headers.join(","));
      afterRecord();
    },
  });
}

// KafkaJS cannot assign partitions itself, so it reads as the only member of a new group.
async function read() {
  let left = Number(options.count);
  const consumer = kafka.consumer({
    groupId: randomUUID(),
    maxBytesPerPartition: Number(options.fetch_bytes),
    maxWaitTimeInMs: 100,
  });
  await consume(consumer, () => --left === 0 && process.exit(0));
}

async function member() {
  const consumer = kafka.consumer({
    groupId: options.group,
    sessionTimeout: Number(options.session_ms),
    heartbeatInterval: 300,
    maxWaitTimeInMs: 100,
  });
  // Only heartbeats show the generation, so an assignment is reported at the first one after it.
  let unreported = null;
  consumer.on(consumer.events.REBALANCING, () => (unreported = null));
  consumer.on(consumer.events.GROUP_JOIN, ({ payload }) => {
    unreported = payload.memberAssignment[topic] ?? [];
  });
  consumer.on(consumer.events.HEARTBEAT, ({ payload }) => {
    if (unreported) print("owns", payload.groupGenerationId, unreported.join(" "));
    unreported = null;
  });
  process.on("SIGTERM", () => consumer.disconnect().then(() => process.exit(0)));
  await consume(consumer, () => {});
}

({ write, read, member })[verb]();
