//! Settings. Make each with `new`, then assign the fields that you want to change.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use super::{Assignor, Error, Partitioner};
use crate::protocol::batch;
use crate::security::ClientSecurity;
use crate::security::sasl::Login;

/// The longest time that fits the protocol's 32-bit counts of milliseconds.
const LONGEST: Duration = Duration::from_millis(i32::MAX as u64);
/// The bound on every size that shapes a request or a reply.
const LARGEST_BYTES: usize = 512 << 20;
/// Brokers deduplicate against a producer's last five batches in a partition.
pub(super) const RETRY_WINDOW: usize = 5;

fn require(holds: bool, rule: &str) -> Result<(), Error> {
    if holds {
        Ok(())
    } else {
        Err(Error::config(rule))
    }
}

fn require_time(name: &str, time: Duration) -> Result<(), Error> {
    let holds = (Duration::from_millis(1)..=LONGEST).contains(&time);
    require(holds, &format!("{name} must be between 1 ms and 24 days"))
}

fn require_size(name: &str, bytes: usize) -> Result<(), Error> {
    let holds = (1..=LARGEST_BYTES).contains(&bytes);
    require(holds, &format!("{name} must be between 1 byte and 512 MiB"))
}

/// How to reach a cluster. A string of bootstrap servers converts into it. For TLS and SASL, see
/// [`with_properties`](Self::with_properties).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConnectionConfig {
    /// `host:port` pairs, separated by commas. The default port is 9092. One that answers is enough to
    /// find the rest.
    pub bootstrap_servers: String,
    /// The name that brokers know this client by. Default: `hayase`.
    pub client_id: String,
    /// How long a broker may take to answer before its connection is given up. It also bounds
    /// each call of [`Admin`](super::Admin), retries included. Default: 30 s.
    pub request_timeout: Duration,
    pub(super) security: ClientSecurity,
    /// Whether its properties had `isolation.level=read_committed`.
    pub(super) needs_read_committed: bool,
    /// The `transactional.id` of its properties.
    pub(super) transactional_id: Option<String>,
}

impl ConnectionConfig {
    /// The defaults, for the cluster at `bootstrap_servers`.
    pub fn new(bootstrap_servers: impl Into<String>) -> Self {
        Self {
            bootstrap_servers: bootstrap_servers.into(),
            client_id: "hayase".to_owned(),
            request_timeout: Duration::from_secs(30),
            security: ClientSecurity::default(),
            needs_read_committed: false,
            transactional_id: None,
        }
    }

    /// Replaces any SASL login, and keeps TLS. Unlike a property, the password has no placeholders.
    pub(crate) fn with_login(mut self, login: Login) -> Self {
        self.security.login = Some(login);
        self
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        require(
            self.client_id.len() <= i16::MAX as usize,
            "client_id is too long",
        )?;
        require_time("request_timeout", self.request_timeout)
    }
}

impl From<&str> for ConnectionConfig {
    fn from(bootstrap_servers: &str) -> Self {
        Self::new(bootstrap_servers)
    }
}

impl From<String> for ConnectionConfig {
    fn from(bootstrap_servers: String) -> Self {
        Self::new(bootstrap_servers)
    }
}

/// Gives an enum the names that Kafka's settings use, through `Display` and `FromStr`.
macro_rules! named {
    ($type:ident, $expected:literal, $($variant:ident = $name:literal $(| $alias:literal)?),+) => {
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name),+ })
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                match text {
                    $($name $(| $alias)? => Ok(Self::$variant),)+
                    _ => Err(Error::config(format!("expected {}, not {text:?}", $expected))),
                }
            }
        }
    };
}

/// Which replicas must have a batch before it is acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Acks {
    /// None: a batch counts as written once it is handed to the operating system (`acks=0`).
    None,
    /// The partition's leader (`acks=1`).
    Leader,
    /// Every in-sync replica (`acks=all`).
    All,
}
named!(
    Acks,
    "0, 1 or all",
    None = "0",
    Leader = "1",
    All = "all" | "-1"
);

/// How a producer compresses its batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// Not at all.
    None,
    /// With gzip.
    Gzip,
    /// With snappy.
    Snappy,
    /// With LZ4.
    Lz4,
    /// With Zstandard.
    Zstd,
}
named!(
    Compression,
    "none, gzip, snappy, lz4 or zstd",
    None = "none",
    Gzip = "gzip",
    Snappy = "snappy",
    Lz4 = "lz4",
    Zstd = "zstd"
);

impl Compression {
    pub(crate) fn codec(self) -> batch::Compression {
        match self {
            Self::None => batch::Compression::None,
            Self::Gzip => batch::Compression::Gzip,
            Self::Snappy => batch::Compression::Snappy,
            Self::Lz4 => batch::Compression::Lz4,
            Self::Zstd => batch::Compression::Zstd,
        }
    }
}

/// The settings of a [`Producer`](super::Producer).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProducerConfig {
    /// How to reach the cluster.
    pub connection: ConnectionConfig,
    /// Default: [`Acks::All`].
    pub acks: Acks,
    /// Whether brokers deduplicate retries, so that retries neither duplicate nor reorder records.
    /// It needs [`Acks::All`] and a `max_in_flight` of at most 5. Default: true.
    pub idempotent: bool,
    /// Default: [`Compression::None`].
    pub compression: Compression,
    /// How long a batch that is not full waits for more records. Default: 5 ms.
    pub linger: Duration,
    /// The size of a full batch, with its header and before compression. A larger record gets a
    /// batch of its own. Default: 256 KiB.
    pub batch_bytes: usize,
    /// The most records in a batch. Default: no limit.
    pub batch_records: usize,
    /// The most bytes of batches in a request, which holds at least one. Default: 4 MiB.
    pub request_bytes: usize,
    /// The most batches in a request. Default: no limit.
    pub request_batches: usize,
    /// The most unanswered requests per broker. Default: 5.
    pub max_in_flight: usize,
    /// The most bytes of unacknowledged records. Beyond it `send` waits. Default: 32 MiB.
    pub buffer_bytes: usize,
    /// How long a batch is retried, and how long `send` waits for room or for a topic.
    /// Default: 2 minutes.
    pub delivery_timeout: Duration,
    /// Whether records without a key stay on one partition until its batch is closed, which makes
    /// larger batches than round-robin by record. Default: false.
    pub sticky: bool,
    /// Chooses partitions ahead of the built-in rule. Default: none.
    pub partitioner: Option<Arc<dyn Partitioner>>,
    /// Whether to ask brokers to create a topic that does not exist. Default: true.
    pub create_topics: bool,
}

impl ProducerConfig {
    /// The defaults, which are the safe ones: idempotent, and acknowledged by all replicas.
    pub fn new(connection: impl Into<ConnectionConfig>) -> Self {
        Self {
            connection: connection.into(),
            acks: Acks::All,
            idempotent: true,
            compression: Compression::None,
            linger: Duration::from_millis(5),
            batch_bytes: 256 << 10,
            batch_records: usize::MAX,
            request_bytes: 4 << 20,
            request_batches: usize::MAX,
            max_in_flight: RETRY_WINDOW,
            buffer_bytes: 32 << 20,
            delivery_timeout: Duration::from_secs(120),
            sticky: false,
            partitioner: None,
            create_topics: true,
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        require(
            self.connection.transactional_id.is_none(),
            "the properties have a transactional.id, and this producer has no transactions",
        )?;
        if self.idempotent {
            require(
                self.acks == Acks::All,
                "an idempotent producer needs acks=all",
            )?;
            require(
                self.max_in_flight <= RETRY_WINDOW,
                "an idempotent producer can have at most 5 requests in flight",
            )?;
        }
        require(self.max_in_flight > 0, "max_in_flight must be at least 1")?;
        require(self.batch_records > 0, "batch_records must be at least 1")?;
        require(
            self.request_batches > 0,
            "request_batches must be at least 1",
        )?;
        require(self.buffer_bytes > 0, "buffer_bytes must be at least 1")?;
        require_size("batch_bytes", self.batch_bytes)?;
        require_size("request_bytes", self.request_bytes)?;
        require_time("delivery_timeout", self.delivery_timeout)?;
        require(
            self.linger < self.delivery_timeout,
            "linger must be shorter than delivery_timeout",
        )
    }
}

/// The settings of a [`TransactionalProducer`](super::TransactionalProducer).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransactionalConfig {
    /// How to connect and write. It must be idempotent. Its `delivery_timeout` also bounds the
    /// retries of each request to a coordinator.
    pub producer: ProducerConfig,
    /// Names this producer across restarts. A new one fences the old one.
    pub transactional_id: String,
    /// The coordinator aborts a transaction that is open for this long. Default: 1 minute.
    pub transaction_timeout: Duration,
}

impl TransactionalConfig {
    /// The defaults, for the producer called `transactional_id`.
    pub fn new(
        connection: impl Into<ConnectionConfig>,
        transactional_id: impl Into<String>,
    ) -> Self {
        Self {
            producer: ProducerConfig::new(connection),
            transactional_id: transactional_id.into(),
            transaction_timeout: Duration::from_secs(60),
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let (id, of_properties) = (
            &self.transactional_id,
            &self.producer.connection.transactional_id,
        );
        require(
            (1..=i16::MAX as usize).contains(&id.len()),
            "transactional_id must have 1 to 32,767 bytes",
        )?;
        require(
            of_properties.as_ref().is_none_or(|other| other == id),
            "the properties have another transactional.id",
        )?;
        require(
            self.producer.idempotent,
            "a transactional producer must be idempotent",
        )?;
        require_time("transaction_timeout", self.transaction_timeout)
    }
}

/// Where a consumer goes when its offset is not in the log, or its group has committed none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OffsetReset {
    /// To the oldest record.
    Earliest,
    /// Past the newest record.
    Latest,
    /// Nowhere: `poll` returns an error, and the partition stops until the next seek.
    Fail,
}

/// What a consumer sees of transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IsolationLevel {
    /// Every record, also of open and of aborted transactions.
    ReadUncommitted,
    /// No record of an aborted transaction, and nothing from the start of the oldest open one on.
    ReadCommitted,
}
named!(
    IsolationLevel,
    "read_uncommitted or read_committed",
    ReadUncommitted = "read_uncommitted",
    ReadCommitted = "read_committed"
);

impl IsolationLevel {
    pub(super) fn to_wire(self) -> i8 {
        (self == Self::ReadCommitted).into()
    }
}

/// The settings of a [`Consumer`](super::Consumer).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConsumerConfig {
    /// How to reach the cluster.
    pub connection: ConnectionConfig,
    /// A broker delays a fetch response until it has this many bytes. Default: 1.
    pub fetch_min_bytes: usize,
    /// The longest that a broker delays a fetch response. Default: 500 ms.
    pub fetch_max_wait: Duration,
    /// The size of a reply, unless its first batch is larger. At most two replies per broker wait
    /// to be read. Default: 16 MiB.
    pub fetch_max_bytes: usize,
    /// One partition's share of a reply. Default: 1 MiB.
    pub partition_max_bytes: usize,
    /// Default: [`OffsetReset::Fail`], or [`OffsetReset::Latest`] in a [`GroupConfig`].
    pub reset: OffsetReset,
    /// It also decides where [`Position::End`](super::Position::End) is.
    /// Default: [`IsolationLevel::ReadUncommitted`].
    pub isolation_level: IsolationLevel,
}

impl ConsumerConfig {
    /// The defaults.
    pub fn new(connection: impl Into<ConnectionConfig>) -> Self {
        Self {
            connection: connection.into(),
            fetch_min_bytes: 1,
            fetch_max_wait: Duration::from_millis(500),
            fetch_max_bytes: 16 << 20,
            partition_max_bytes: 1 << 20,
            reset: OffsetReset::Fail,
            isolation_level: IsolationLevel::ReadUncommitted,
        }
    }

    /// Every wanted record exists already, so long polling would only add delay.
    pub(crate) fn expect_no_new_records(&mut self) {
        self.fetch_max_wait = Duration::from_millis(10);
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        require(
            !self.connection.needs_read_committed
                || self.isolation_level == IsolationLevel::ReadCommitted,
            "the properties have isolation.level=read_committed, which they cannot set; give it as \
             --isolation-level, or in ConsumerConfig",
        )?;
        require_size("fetch_min_bytes", self.fetch_min_bytes)?;
        require_size("fetch_max_bytes", self.fetch_max_bytes)?;
        require_size("partition_max_bytes", self.partition_max_bytes)?;
        require_time("fetch_max_wait", self.fetch_max_wait)
    }
}

/// How the members of a group come by their partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupProtocol {
    /// One member computes the assignment, and in each rebalance all give up all their partitions.
    Classic,
    /// KIP-848, from Kafka 4.0: the coordinator computes it, and only the partitions that move stop.
    Consumer,
}
named!(
    GroupProtocol,
    "classic or consumer",
    Classic = "classic",
    Consumer = "consumer"
);

/// The settings of a [`GroupConsumer`](super::GroupConsumer).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupConfig {
    /// How to connect and fetch.
    pub consumer: ConsumerConfig,
    /// The group to join.
    pub group_id: String,
    /// Default: [`GroupProtocol::Classic`].
    pub protocol: GroupProtocol,
    /// A member whose heartbeats go unanswered for this long has lost its partitions. Under
    /// [`GroupProtocol::Consumer`] the broker has its own setting, which this should match.
    /// Default: 45 s.
    pub session_timeout: Duration,
    /// The time between heartbeats, which bounds how soon a member learns of a rebalance. Under
    /// [`GroupProtocol::Consumer`] the broker sets it. Default: 3 s.
    pub heartbeat_interval: Duration,
    /// A member that has not polled for this long leaves the group until it polls again.
    /// Default: 5 minutes.
    pub max_poll_interval: Duration,
    /// How often to commit the records that earlier polls returned. They are also committed
    /// before a rebalance and on closing. With `None`, only `commit` commits. Default: 5 s.
    pub auto_commit: Option<Duration>,
    /// The assignors that a classic member supports, the preferred one first. Default: range, then
    /// round-robin.
    pub assignors: Vec<Assignor>,
    /// The coordinator's assignor under [`GroupProtocol::Consumer`], such as `uniform` or `range`.
    /// Default: the broker's choice.
    pub server_assignor: Option<String>,
}

impl GroupConfig {
    /// The defaults, for a member of `group_id`.
    pub fn new(connection: impl Into<ConnectionConfig>, group_id: impl Into<String>) -> Self {
        Self {
            consumer: ConsumerConfig {
                reset: OffsetReset::Latest,
                ..ConsumerConfig::new(connection)
            },
            group_id: group_id.into(),
            protocol: GroupProtocol::Classic,
            session_timeout: Duration::from_secs(45),
            heartbeat_interval: Duration::from_secs(3),
            max_poll_interval: Duration::from_secs(300),
            auto_commit: Some(Duration::from_secs(5)),
            assignors: vec![Assignor::Range, Assignor::RoundRobin],
            server_assignor: None,
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        require(!self.group_id.is_empty(), "group_id must not be empty")?;
        require(!self.assignors.is_empty(), "assignors must not be empty")?;
        require(
            self.server_assignor.is_none() || self.protocol == GroupProtocol::Consumer,
            "server_assignor needs GroupProtocol::Consumer",
        )?;
        require_time("session_timeout", self.session_timeout)?;
        require_time("heartbeat_interval", self.heartbeat_interval)?;
        require_time("max_poll_interval", self.max_poll_interval)?;
        self.auto_commit
            .map_or(Ok(()), |interval| require_time("auto_commit", interval))?;
        require(
            self.heartbeat_interval < self.session_timeout,
            "heartbeat_interval must be shorter than session_timeout",
        )
    }
}

/// How strictly a broker keeps to [`ShareConfig::max_records`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AcquireMode {
    /// It rounds up to the end of a batch.
    BatchOptimized,
    /// Exactly, though it still sends whole batches. It needs Kafka 4.2.
    RecordLimit,
}
named!(
    AcquireMode,
    "batch_optimized or record_limit",
    BatchOptimized = "batch_optimized",
    RecordLimit = "record_limit"
);

/// The settings of a [`ShareConsumer`](super::ShareConsumer).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ShareConfig {
    /// How to reach the cluster.
    pub connection: ConnectionConfig,
    /// The share group to join.
    pub group_id: String,
    /// How many records one fetch acquires. All must be processed within the group's lock duration,
    /// and a partition has only so many locks for all its members. Default: 500.
    pub max_records: usize,
    /// Default: [`AcquireMode::BatchOptimized`].
    pub acquire_mode: AcquireMode,
    /// A broker delays a fetch response until it has this many bytes. Default: 1.
    pub fetch_min_bytes: usize,
    /// The longest that a broker delays a fetch response. A commit or a renewal waits for that
    /// response. Default: 500 ms.
    pub fetch_max_wait: Duration,
    /// The size of a reply, unless its first batch is larger. Default: 16 MiB.
    pub fetch_max_bytes: usize,
    /// A member that has not polled for this long leaves the group until it polls again.
    /// Default: 5 minutes.
    pub max_poll_interval: Duration,
}

impl ShareConfig {
    /// The defaults, for a member of `group_id`.
    pub fn new(connection: impl Into<ConnectionConfig>, group_id: impl Into<String>) -> Self {
        let consumer = ConsumerConfig::new(connection);
        Self {
            connection: consumer.connection,
            group_id: group_id.into(),
            max_records: 500,
            acquire_mode: AcquireMode::BatchOptimized,
            fetch_min_bytes: consumer.fetch_min_bytes,
            fetch_max_wait: consumer.fetch_max_wait,
            fetch_max_bytes: consumer.fetch_max_bytes,
            max_poll_interval: Duration::from_secs(300),
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        require(!self.group_id.is_empty(), "group_id must not be empty")?;
        require(
            !self.connection.needs_read_committed,
            "the properties have isolation.level=read_committed, which a share consumer cannot \
             choose; set share.isolation.level on the group",
        )?;
        require(
            (1..=i32::MAX as usize).contains(&self.max_records),
            "max_records must be between 1 and 2,147,483,647",
        )?;
        require_size("fetch_min_bytes", self.fetch_min_bytes)?;
        require_size("fetch_max_bytes", self.fetch_max_bytes)?;
        require_time("fetch_max_wait", self.fetch_max_wait)?;
        require_time("max_poll_interval", self.max_poll_interval)
    }
}
