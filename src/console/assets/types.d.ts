// The replies of the API. Offsets and record timestamps are strings, since they have 64 bits.

/** Seconds since the epoch and a value, which is null where it was unknown. */
type Series = [number, number | null][];

interface Session {
  user: string | null;
  needs_login: boolean;
  read_only: boolean;
  refresh_ms: number;
}

/** The state of the sampler. Every reply that comes from a sample has it. */
interface Sampled {
  sample: { at_ms: number; error: string | null; warnings: string[] };
}

interface Page<Row> {
  rows: Row[];
  total: number;
  page: number;
  pages: number;
}

interface Broker {
  id: number;
  address: string | null;
  rack: string | null;
  live: boolean;
  controller: boolean;
  leaders: number;
  replicas: number;
}

interface BrokerMetrics {
  address: string;
  error: string | null;
  shards: { shard: number; load: number | null; connections: number; replicas: number }[];
  bytes_in: Series;
  bytes_out: Series;
  sync_mean: Series;
  sync_p99: Series;
}

interface Cluster extends Sampled {
  /** Empty if the brokers name none. */
  id: string;
  brokers: Broker[];
  topics: number;
  partitions: number;
  groups: number;
  size_bytes: number | null;
  problems: string[];
  troubled: PartitionRow[];
  stuck: Page<GroupRow>;
  rate: Series;
  lag: Series;
  metrics: BrokerMetrics[] | null;
}

interface TopicRow {
  name: string;
  internal: boolean;
  partitions: number;
  replication_factor: number;
  leaderless: number;
  under_replicated: number;
  records: number | null;
  size_bytes: number | null;
  rate: number | null;
  groups: number;
}

interface PartitionRow {
  topic: string;
  partition: number;
  leader: number | null;
  replicas: number[];
  in_sync: number[];
  start: string | null;
  end: string | null;
  size_bytes: number | null;
}

interface Topic extends Sampled {
  topic: TopicRow;
  rate: Series;
}

interface Setting {
  name: string;
  value: string | null;
  meaning: string | null;
  overridden: boolean;
}

interface GroupRow {
  id: string;
  kind: string;
  state: string;
  members: number | null;
  topics: number;
  lag: number | null;
  lag_ms: number | null;
  /** The partitions whose lag is unknown. */
  unknown: number;
  stuck: number;
  trend: Series;
}

interface LagRow {
  topic: string;
  partition: number;
  committed: string | null;
  start: string | null;
  end: string | null;
  lag: number | null;
  lag_ms: number | null;
  stuck_ms: number | null;
  client: string | null;
}

interface MemberRow {
  id: string;
  instance_id: string | null;
  client_id: string;
  host: string;
  partitions: number;
  assignment: string;
}

interface Group extends Sampled {
  group: GroupRow;
  error: string | null;
  lag: Series;
  lag_seconds: Series;
  stuck: LagRow[];
}

/** The start of a key, value or header, as `text` if it is UTF-8 and else as `hex`. */
interface Bytes {
  size: number;
  truncated: boolean;
  text?: string;
  hex?: string;
}

interface KafkaRecord {
  partition: number;
  offset: string;
  timestamp_ms: string;
  key: Bytes | null;
  value: Bytes | null;
  headers: { name: Bytes; value: Bytes | null }[];
  header_count: number;
}

interface Scan {
  records: KafkaRecord[];
  scanned: number;
  /** Where the next page starts in each partition that has more. */
  resume: Record<string, string> | null;
  notes: string[];
}

/** One line of a tail's stream. */
interface TailUpdate {
  records: KafkaRecord[];
  scanned: number;
  omitted: number;
  obstacle: string | null;
}

/** What a change would do. Posting the token applies exactly that. */
interface Preview {
  summary: string;
  columns: string[];
  rows: string[][];
  warnings: string[];
  /** Null if the change cannot be applied now. The warnings say why. */
  token: string | null;
}

type Child = Node | string | number | null | undefined | false | Child[];

type Query = Record<string, string | number | null | undefined>;

/** What a page is given. `signal` is aborted when the user leaves it. */
interface PageContext {
  session: Session;
  signal: AbortSignal;
}

interface Column<Row> {
  title: string;
  cell: (row: Row) => Child;
  /** The name by which the server sorts. */
  sort?: string;
  numeric?: boolean;
  /** Hidden on a narrow screen. */
  minor?: boolean;
}
