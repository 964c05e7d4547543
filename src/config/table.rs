//! Every setting that Hayase acts on, one row each. Those of TLS and SASL are in `security_keys`, and
//! those of groups in `group`.
//!
//! A row's one-line comment is also its text in DescribeConfigs and in `docs/configuration.md`.
//! After changing a row, run `HAYASE_UPDATE_DOCS=1 cargo test --lib config::` to bring that page
//! up to date.

use std::path::PathBuf;

use super::layers::{Layers, Overrides};
use super::listeners::Endpoint;
use super::resolved::ResolvedPlaceholders;
use super::setting::ValueType::{
    Addresses, Bool, Directories, Directory, Endpoints, Int, IntWithin, List, ListOf, Long,
    NodeIds, OneOf, Password, Rate, Ratio, Replicas, Short, Text, Voters,
};
use super::setting::{NEVER, Setting, SettingKey};
use super::super_users::SuperUsers;
use super::throttled::ThrottledReplicas;
use super::values::{CleanupPolicy, FromSetting, IoMode};
use super::voters::Voter;
use crate::protocol::NodeId;
use crate::protocol::batch::{Compression, TimestampType};
use crate::security::Secret;

const MINUTE_MS: i64 = 60_000;
const HOUR_MS: i64 = 60 * MINUTE_MS;
/// The key that lists the providers' names. It is also the prefix of each provider's own keys.
pub(super) const PROVIDERS_KEY: &str = "config.providers";

pub const MAX_CONNECTIONS: &str = "max.connections";
pub const AUTO_REBALANCE: &str = "auto.replica.rebalance.enable";
pub const DRAINED_BROKERS: &str = "drained.brokers";
pub const CREATION_RATE: &str = "max.connection.creation.rate";

/// Declares a struct with a field per row, the rows themselves, and the way from one to the other.
macro_rules! table {
    (
        $(#[$meta:meta])*
        struct $name:ident from $rows:ident $(keeping $given:ident)? {
            $(#[doc = $doc:literal] $field:ident: $type:ty = $row:expr;)*
        }
    ) => {
        $(#[$meta])*
        pub struct $name {
            $(#[doc = $doc] pub $field: $type,)*
            $(
                /// The checked values that the broker was started with, by key.
                pub $given: Overrides,
                /// What config providers gave for them.
                pub resolved: ResolvedPlaceholders,
                /// The values that were set at run time, by canonical key.
                pub dynamic: Overrides,
            )?
        }

        pub(super) const $rows: &[Setting] = &[$($row.doc($doc),)*];

        impl $name {
            /// The values in effect under `layers`.
            pub fn resolve(layers: &Layers<'_>) -> Self {
                Self {
                    $($field: FromSetting::from_setting(&layers.value(&const { $row }))
                        .expect("a row's kind allows only what its field can hold"),)*
                    $($given: layers.start_up.clone(), resolved: ResolvedPlaceholders::default(),
                        dynamic: Overrides::new(),)?
                }
            }

            /// Resolves anew the fields that can change at run time.
            #[allow(dead_code)]
            pub(super) fn update(&mut self, layers: &Layers<'_>) {
                let new = Self::resolve(layers);
                $(if const { $row.is_dynamic } { self.$field = new.$field; })*
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::resolve(&Layers::NONE)
            }
        }
    };
}

table! {
    /// A broker's settings. A metadata image has the current values of those that are dynamic.
    #[derive(Clone)]
    struct BrokerConfig from BROKER keeping start_up {
        /// This broker's id. A data directory keeps the id that it was first started with.
        node_id: NodeId = Setting::new("node.id", Int(0), "1")
            .synonyms(const { &[SettingKey::new("broker.id", Int(0))] });
        /// The rack that clients are told this broker is in.
        broker_rack: Option<String> = Setting::unset("broker.rack", Text);
        /// The directories for partitions, one on each disk.
        log_dirs: Vec<PathBuf> = Setting::new("log.dirs", Directories, "./hayase-data")
            .synonyms(const { &[SettingKey::new("log.dir", Directories)] });
        /// Where a new node keeps the cluster's metadata; by default the first of `log.dirs`.
        metadata_log_dir: Option<String> = Setting::unset("metadata.log.dir", Directory);
        /// Those of `log.dirs` that get no new replicas.
        cordoned_log_dirs: Vec<PathBuf> = Setting::unset("cordoned.log.dirs", List).dynamic();
        /// How long a directory may be offline before its replicas are rebuilt in the others.
        log_dir_failure_timeout_ms: i64 = Setting::new("log.dir.failure.timeout.ms", Long(1), "30000");
        /// The bytes a second that a broker copies between its directories.
        alter_log_dirs_rate: i64 =
            Setting::new("replica.alter.log.dirs.io.max.bytes.per.second", Long(1), NEVER).dynamic().internal();
        /// Whether topics may use tiered storage. A broker then needs `remote.log.storage.url`.
        remote_storage_system_enable: bool = Setting::new("remote.log.storage.system.enable", Bool, "false");
        /// Where tiered topics keep their segments: `s3://BUCKET/PREFIX`, `gs://`, `az://` or `file:///PATH`.
        remote_storage_url: Option<String> = Setting::unset("remote.log.storage.url", Text);
        /// The most disk space that remote records take while they are read.
        remote_cache_bytes: usize = Setting::new("remote.log.cache.bytes", Long(1), "1073741824");
        /// How often a leader looks for segments to upload, and for remote ones that have expired.
        remote_task_interval_ms: u64 = Setting::new("remote.log.manager.task.interval.ms", Long(1), "30000");
        /// The bytes a second that a broker uploads.
        remote_copy_rate: i64 =
            Setting::new("remote.log.manager.copy.max.bytes.per.second", Long(1), NEVER).dynamic();
        /// The bytes a second that a broker downloads for consumers.
        remote_fetch_rate: i64 =
            Setting::new("remote.log.manager.fetch.max.bytes.per.second", Long(1), NEVER).dynamic();
        /// The longest that a search by time waits for the remote store.
        remote_list_offsets_timeout_ms: i64 =
            Setting::new("remote.list.offsets.request.timeout.ms", Long(1), "30000").dynamic();
        /// Whether a new replica of a tiered partition copies only what has not been uploaded.
        follower_fetches_last_tiered_offset: bool =
            Setting::new("follower.fetch.last.tiered.offset.enable", Bool, "false").dynamic();
        /// Where to accept clients. An empty host means every interface, and port 0 a free port.
        listeners: Vec<Endpoint> = Setting::new("listeners", Endpoints, "PLAINTEXT://127.0.0.1:9092");
        /// The addresses that clients are told to use, where they differ from the listeners' own.
        advertised_listeners: Vec<Endpoint> = Setting::unset("advertised.listeners", Endpoints);
        /// The listener through which followers fetch; by default the first.
        inter_broker_listener_name: Option<String> = Setting::unset("inter.broker.listener.name", Text);
        /// `HOST:PORT` for `/metrics`, `/healthz` and `/readyz`. Without it there is no HTTP.
        http_address: Option<String> = Setting::unset("http.address", Text);
        /// The nodes that vote on the metadata. Without these or bootstrap servers, the broker runs alone.
        controller_quorum_voters: Vec<Voter> = Setting::unset("controller.quorum.voters", Voters);
        /// Where to find the controllers, if there is no voter list. Voters then change only on request.
        controller_quorum_bootstrap_servers: Option<String> =
            Setting::unset("controller.quorum.bootstrap.servers", Addresses);
        /// Whether a controller without a voter list asks to become a voter when it starts.
        controller_quorum_auto_join_enable: bool =
            Setting::new("controller.quorum.auto.join.enable", Bool, "false");
        /// The longest that a voter goes without word from the controller before it calls an election.
        controller_quorum_fetch_timeout_ms: u64 =
            Setting::new("controller.quorum.fetch.timeout.ms", Int(100), "1400");
        /// How often a broker tells the controller that it is alive.
        broker_heartbeat_interval_ms: u64 = Setting::new("broker.heartbeat.interval.ms", Int(1), "250");
        /// How long the controller waits for a heartbeat before it fences the broker.
        broker_session_timeout_ms: i64 = Setting::new("broker.session.timeout.ms", Int(1), "2000");
        /// The id that a new cluster gets; by default a random one. An existing cluster keeps its own.
        cluster_id: Option<String> = Setting::unset("cluster.id", Text);
        /// Whether a broker hands its partitions over before it stops.
        controlled_shutdown_enable: bool = Setting::new("controlled.shutdown.enable", Bool, "true");
        /// Forces appends and fetches through io_uring, plain system calls, or epoll and I/O threads.
        io_mode: IoMode = Setting::new("io.mode", OneOf(&["auto", "uring", "syscall", "epoll"]), "auto");
        /// Whether hot partitions move to less loaded shards.
        shard_balance_partitions: bool = Setting::new("shard.balance.partitions.enable", Bool, "true").dynamic();
        /// Whether a connection moves to the shard that owns its partitions.
        shard_balance_connections: bool = Setting::new("shard.balance.connections.enable", Bool, "true").dynamic();
        /// How often the load of shards is sampled. A move takes five samples that call for it.
        shard_balance_interval_ms: u64 = Setting::new("shard.balance.interval.ms", Int(10), "2000");
        /// The largest request. A larger one closes its connection.
        socket_request_max_bytes: usize = Setting::new("socket.request.max.bytes", Int(1), "104857600");
        /// The memory for connections, requests, replies and caches; -1 takes half of the cgroup's limit or the machine's memory.
        memory_budget_bytes: i64 = Setting::new("memory.budget.bytes", Long(-1), "-1");
        /// Bytes of requests held in memory before the broker stops reading, up to a quarter of the memory budget; -1 lets it choose.
        queued_max_request_bytes: i64 = Setting::new("queued.max.request.bytes", Long(-1), "-1");
        /// How long a connection may be idle before it is closed; negative means for ever.
        connections_max_idle_ms: i64 = Setting::new("connections.max.idle.ms", Long(i64::MIN), "600000");
        /// The most connections; -1 means as many as the memory budget has room for. The limit on open files binds too.
        max_connections: i64 = Setting::new(MAX_CONNECTIONS, Int(-1), "-1").dynamic();
        /// The most connections that are accepted in a second. Further ones wait.
        max_connection_creation_rate: u32 = Setting::new(CREATION_RATE, Int(0), "2147483647").dynamic();
        /// The most connections from one address.
        max_connections_per_ip: usize = Setting::new("max.connections.per.ip", Int(0), "2147483647").dynamic();
        /// `HOST:COUNT` for each address that may have another number of connections.
        max_connections_per_ip_overrides: Option<String> =
            Setting::unset("max.connections.per.ip.overrides", List).dynamic();
        /// The most partitions in the cluster. The controller's value counts.
        max_partitions: usize = Setting::new("max.partitions", Int(1), "200000");
        /// A quiet client may use its byte quota for this many windows, less one, at once.
        quota_window_num: u64 = Setting::new("quota.window.num", Int(1), "11");
        /// The length of each of those windows.
        quota_window_size_seconds: u64 = Setting::new("quota.window.size.seconds", Int(1), "1");
        /// A quiet client may use its `controller_mutation_rate` for this many windows at once.
        controller_quota_window_num: u64 = Setting::new("controller.quota.window.num", Int(1), "11");
        /// The length of each of those windows.
        controller_quota_window_size_seconds: u64 =
            Setting::new("controller.quota.window.size.seconds", Int(1), "1");
        /// `org.apache.kafka.common.replica.RackAwareReplicaSelector` sends consumers to a follower in their rack.
        replica_selector_class: Option<String> = Setting::unset("replica.selector.class", Text);
        /// The most record bytes in one Fetch response, unless its first batch is larger.
        fetch_max_bytes: usize = Setting::new("fetch.max.bytes", Int(1024), "57671680");
        /// How many fetch sessions are kept.
        max_incremental_fetch_session_cache_slots: usize =
            Setting::new("max.incremental.fetch.session.cache.slots", Int(0), "1000");
        /// The most partitions in one DescribeTopicPartitions response.
        max_request_partition_size_limit: usize =
            Setting::new("max.request.partition.size.limit", Int(1), "2000");
        /// `org.apache.kafka.metadata.authorizer.StandardAuthorizer` switches ACLs on.
        authorizer_class_name: Option<String> = Setting::unset("authorizer.class.name", Text);
        /// The principals whom no ACL binds, as `User:a;User:b`.
        super_users: SuperUsers = Setting::unset("super.users", Text);
        /// Whether a resource that no ACL names is open to all.
        allow_everyone_if_no_acl_found: bool =
            Setting::new("allow.everyone.if.no.acl.found", Bool, "false");
        /// `NAME:PASSWORD` of a user to create if the cluster has none.
        bootstrap_user: Option<Secret> = Setting::unset("bootstrap.user", Password);
        /// Whether a Metadata request may create the topics that it names.
        auto_create_topics_enable: bool = Setting::new("auto.create.topics.enable", Bool, "true");
        /// Whether topics may be deleted.
        delete_topic_enable: bool = Setting::new("delete.topic.enable", Bool, "true");
        /// The partitions of a topic that is created without a count.
        num_partitions: i32 = Setting::new("num.partitions", Int(1), "1");
        /// The replicas of a topic that is created without a factor; if unset 3, or the number of voters if lower.
        default_replication_factor: Option<i16> = Setting::unset("default.replication.factor", Short(1));
        /// Whether leadership returns to preferred replicas by itself.
        auto_leader_rebalance_enable: bool = Setting::new("auto.leader.rebalance.enable", Bool, "true");
        /// How often the controller gives leadership back to preferred replicas that are in sync.
        leader_imbalance_check_interval_seconds: i64 =
            Setting::new("leader.imbalance.check.interval.seconds", Long(1), "5");
        /// Whether the controller moves replicas by itself: to new brokers, off full disks and dead brokers, and to even out load.
        auto_rebalance_enable: bool = Setting::new(AUTO_REBALANCE, Bool, "false").dynamic();
        /// While it does, the most that a broker sends or fetches in a second for reassignments that have no other throttle.
        auto_rebalance_rate: i64 =
            Setting::new("auto.replica.rebalance.bytes.per.second", Long(1024), "52428800").dynamic();
        /// How often brokers then report their load, and the controller looks for moves.
        auto_rebalance_interval_ms: i64 = Setting::new("auto.replica.rebalance.interval.ms", Int(100), "60000").dynamic();
        /// How full a broker's disks may then be before replicas are moved off them.
        auto_rebalance_max_disk_percent: u32 =
            Setting::new("auto.replica.rebalance.max.disk.percent", IntWithin(10, 100), "85").dynamic();
        /// How long a broker may then be down before its replicas are restored on others.
        auto_rebalance_dead_broker_ms: i64 =
            Setting::new("auto.replica.rebalance.dead.broker.timeout.ms", Long(0), "900000").dynamic();
        /// The brokers that lead only where no other replica can. Set only at run time, for the whole cluster, as `hayase cluster drain` does.
        drained_brokers: Vec<NodeId> = Setting::unset(DRAINED_BROKERS, NodeIds).dynamic();
        /// How long a follower may go without catching up before it is dropped from the ISR.
        replica_lag_time_max_ms: i64 = Setting::new("replica.lag.time.max.ms", Int(1), "30000");
        /// The most bytes of one partition that a follower asks for at a time.
        replica_fetch_max_bytes: i32 = Setting::new("replica.fetch.max.bytes", Int(0), "4000000");
        /// The most bytes that a follower's shard asks one leader for at a time. Above 4 MiB, buffers are not reused.
        replica_fetch_response_max_bytes: i32 =
            Setting::new("replica.fetch.response.max.bytes", Int(0), "4000000");
        /// How long a follower's fetch waits for records. Keep it well below `replica.lag.time.max.ms`.
        replica_fetch_wait_max_ms: i32 = Setting::new("replica.fetch.wait.max.ms", Int(1), "500");
        /// The longest pause of a follower after an error. It starts at 5 ms and doubles.
        replica_fetch_backoff_ms: u64 = Setting::new("replica.fetch.backoff.ms", Int(0), "1000");
        /// The longest that a follower waits for an overdue answer before it reconnects. It starts at 3 s and doubles.
        replica_socket_timeout_ms: u64 = Setting::new("replica.socket.timeout.ms", Int(1), "30000");
        /// How often a node of a cluster writes its high watermarks down. A single broker needs none.
        replica_high_watermark_checkpoint_interval_ms: u64 =
            Setting::new("replica.high.watermark.checkpoint.interval.ms", Long(1), "5000");
        /// How often recovery points are written down.
        log_flush_offset_checkpoint_interval_ms: u64 =
            Setting::new("log.flush.offset.checkpoint.interval.ms", Int(1), "60000");
        /// How often retention looks for segments to delete.
        log_retention_check_interval_ms: u64 =
            Setting::new("log.retention.check.interval.ms", Long(1), "300000");
        /// How fast the broker reads its logs to check them for damage; 0 turns that off.
        log_scrub_bytes_per_second: u64 = Setting::new("log.scrub.bytes.per.second", Long(0), "8388608");
        /// The longest rest between two such passes. A broker with little data rests for less.
        log_scrub_interval_ms: u64 = Setting::new("log.scrub.interval.ms", Long(1), "86400000");
        /// Whether compaction runs.
        log_cleaner_enable: bool = Setting::new("log.cleaner.enable", Bool, "true");
        /// How long compaction rests when it finds nothing to do.
        log_cleaner_backoff_ms: u64 = Setting::new("log.cleaner.backoff.ms", Long(0), "15000").dynamic();
        /// The most memory that compaction uses to remember keys.
        log_cleaner_dedupe_buffer_size: u64 =
            Setting::new("log.cleaner.dedupe.buffer.size", Long(1), "134217728").dynamic();
        /// The most bytes that compaction reads and writes in a second.
        log_cleaner_io_max_bytes_per_second: f64 =
            Setting::new("log.cleaner.io.max.bytes.per.second", Rate, "1.7976931348623157E308").dynamic();
        /// The shortest time between two runs of a consumer group's assignor.
        group_consumer_assignment_interval_ms: i64 =
            Setting::new("group.consumer.assignment.interval.ms", Int(0), "1000").dynamic();
        /// The group protocols that clients may use. Only `consumer` can be left out to any effect.
        group_coordinator_rebalance_protocols: Option<String> = Setting::new(
            "group.coordinator.rebalance.protocols",
            ListOf(&["classic", "consumer", "share", "streams"]),
            "classic,consumer",
        );
        /// The assignors that a consumer group may ask for. The first is the default.
        group_consumer_assignors: Option<String> =
            Setting::new("group.consumer.assignors", ListOf(&["uniform", "range"]), "uniform,range");
        /// How often the members of a consumer group are told to send heartbeats.
        group_consumer_heartbeat_interval_ms: i32 =
            Setting::new("group.consumer.heartbeat.interval.ms", Int(1), "5000");
        /// The most members of one consumer group.
        group_consumer_max_size: usize = Setting::new("group.consumer.max.size", Int(1), "10000");
        /// Whether a group with members may move from the classic protocol (`upgrade`), back to it, both or neither.
        group_consumer_migration_policy: Option<String> = Setting::new(
            "group.consumer.migration.policy",
            OneOf(&["bidirectional", "upgrade", "downgrade", "disabled"]),
            "bidirectional",
        );
        /// How long a member of a consumer group may be silent before it is put out.
        group_consumer_session_timeout_ms: i64 =
            Setting::new("group.consumer.session.timeout.ms", Int(1), "45000");
        /// How long the first rebalance of an empty classic group waits for more members.
        group_initial_rebalance_delay_ms: i64 =
            Setting::new("group.initial.rebalance.delay.ms", Int(0), "3000");
        /// The shortest session timeout that a classic member may ask for.
        group_min_session_timeout_ms: i64 = Setting::new("group.min.session.timeout.ms", Int(0), "6000");
        /// The longest session timeout that a classic member may ask for.
        group_max_session_timeout_ms: i64 =
            Setting::new("group.max.session.timeout.ms", Int(0), "1800000");
        /// The most members of one classic group.
        group_max_size: usize = Setting::new("group.max.size", Int(1), "10000");
        /// The most member ids that one classic group has given out and not yet seen again.
        group_max_pending_members: usize = Setting::new("group.max.pending.members", Int(1), "1000");
        /// The most groups in one partition of `__consumer_offsets`.
        max_groups_per_partition: usize = Setting::new("max.groups.per.partition", Int(1), "10000");
        /// The longest metadata text of a committed offset.
        offset_metadata_max_bytes: usize = Setting::new("offset.metadata.max.bytes", Int(0), "4096");
        /// How long a group's write to `__consumer_offsets` waits for the in-sync replicas.
        offsets_commit_timeout_ms: i32 = Setting::new("offsets.commit.timeout.ms", Int(1), "5000");
        /// How long the offsets of a group without members are kept.
        offsets_retention_minutes: i64 = Setting::new("offsets.retention.minutes", Int(1), "10080");
        /// How often expired offsets are looked for.
        offsets_retention_check_interval_ms: i64 =
            Setting::new("offsets.retention.check.interval.ms", Long(1), "600000");
        /// The partitions that `__consumer_offsets` is created with.
        offsets_topic_num_partitions: i32 = Setting::new("offsets.topic.num.partitions", Int(1), "50");
        /// The replicas that `__consumer_offsets` is created with and grows to; if unset 3, or the number of voters if lower.
        offsets_topic_replication_factor: Option<i16> =
            Setting::unset("offsets.topic.replication.factor", Short(1));
        /// The `segment.bytes` that `__consumer_offsets` is created with.
        offsets_topic_segment_bytes: u32 =
            Setting::new("offsets.topic.segment.bytes", Int(1 << 20), "104857600");
        /// The longest time-out that a transactional producer may ask for.
        transaction_max_timeout_ms: i32 = Setting::new("transaction.max.timeout.ms", Int(1), "900000");
        /// How often transactions that have timed out are looked for, and aborted.
        transaction_timeout_check_interval_ms: i64 =
            Setting::new("transaction.abort.timed.out.transaction.cleanup.interval.ms", Int(1), "10000");
        /// How long a transactional id is kept after its last transaction.
        transactional_id_expiration_ms: i64 =
            Setting::new("transactional.id.expiration.ms", Int(1), "604800000");
        /// The most transactional ids in one partition of `__transaction_state`.
        max_transactional_ids_per_partition: usize =
            Setting::new("max.transactional.ids.per.partition", Int(1), "20000");
        /// How often expired transactional ids are looked for.
        transaction_expiration_check_interval_ms: i64 =
            Setting::new("transaction.remove.expired.transaction.cleanup.interval.ms", Int(1), "3600000");
        /// The partitions that `__transaction_state` is created with.
        transaction_log_num_partitions: i32 =
            Setting::new("transaction.state.log.num.partitions", Int(1), "50");
        /// The replicas that `__transaction_state` is created with and grows to; if unset 3, or the number of voters if lower.
        transaction_log_replication_factor: Option<i16> =
            Setting::unset("transaction.state.log.replication.factor", Short(1));
        /// The `min.insync.replicas` that `__transaction_state` is created with; if unset, as for any topic.
        transaction_log_min_isr: Option<i16> = Setting::unset("transaction.state.log.min.isr", Short(1));
        /// The `segment.bytes` that `__transaction_state` is created with.
        transaction_log_segment_bytes: u32 =
            Setting::new("transaction.state.log.segment.bytes", Int(1 << 20), "104857600");
        /// The shortest time between two runs of a share group's assignor.
        group_share_assignment_interval_ms: i32 =
            Setting::new("group.share.assignment.interval.ms", Int(0), "1000").dynamic();
        /// How often the members of a share group are told to send heartbeats.
        group_share_heartbeat_interval_ms: i32 = Setting::new("group.share.heartbeat.interval.ms", Int(1), "5000");
        /// How long a member of a share group may be silent before it is put out.
        group_share_session_timeout_ms: i32 = Setting::new("group.share.session.timeout.ms", Int(1), "45000");
        /// The most members of a share group.
        group_share_max_size: usize = Setting::new("group.share.max.size", IntWithin(1, 1000), "200");
        /// The most share sessions on this broker.
        group_share_max_sessions: usize = Setting::new("group.share.max.share.sessions", Int(1), "2000");
        /// How often a share group gets a record before it is given up.
        group_share_delivery_limit: i32 = Setting::new("group.share.delivery.count.limit", IntWithin(2, 10), "5");
        /// How far a share group's deliveries may run ahead of a partition's oldest unfinished record.
        group_share_max_record_locks: i32 =
            Setting::new("group.share.partition.max.record.locks", IntWithin(100, 10_000), "2000");
        /// How long a member of a share group holds a record before it is delivered again.
        group_share_lock_duration_ms: i32 =
            Setting::new("group.share.record.lock.duration.ms", IntWithin(1000, 3_600_000), "30000");
        /// The partitions that `__share_group_state` is created with.
        share_state_num_partitions: i32 = Setting::new("share.coordinator.state.topic.num.partitions", Int(1), "50");
        /// The replicas that `__share_group_state` is created with and grows to; if unset 3, or the number of voters if lower.
        share_state_replication_factor: Option<i16> =
            Setting::unset("share.coordinator.state.topic.replication.factor", Short(1));
        /// The `min.insync.replicas` that `__share_group_state` is created with; if unset, as for any topic.
        share_state_min_isr: Option<i16> = Setting::unset("share.coordinator.state.topic.min.isr", Short(1));
        /// The `segment.bytes` that `__share_group_state` is created with.
        share_state_segment_bytes: u32 =
            Setting::new("share.coordinator.state.topic.segment.bytes", Int(1 << 20), "104857600");
        /// How often the records in `__share_group_state` that are no longer needed are deleted.
        share_state_prune_interval_ms: i64 =
            Setting::new("share.coordinator.state.topic.prune.interval.ms", Int(1), "300000").internal();
        /// How long a write to `__share_group_state` waits for its replicas.
        share_write_timeout_ms: i32 = Setting::new("share.coordinator.write.timeout.ms", Int(1), "5000");
        /// What the name of a dead-letter topic must start with.
        dead_letter_topic_prefix: Option<String> =
            Setting::new("errors.deadletterqueue.topic.name.prefix", Text, "dlq.").dynamic();
        /// Whether a missing dead-letter topic is created.
        dead_letter_auto_create: bool =
            Setting::new("errors.deadletterqueue.auto.create.topics.enable", Bool, "false").dynamic();
    }
}

const CODECS: &[&str] = &["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"];

table! {
    /// The settings in effect for one topic. All can change while the broker runs. `i64::MAX`
    /// means "never".
    #[derive(Clone, Debug, PartialEq)]
    struct TopicConfig from TOPIC {
        /// Whether old records are deleted, compacted by key, both or neither.
        cleanup_policy: CleanupPolicy =
            Setting::new("log.cleanup.policy", ListOf(&["compact", "delete"]), "delete")
                .topic("cleanup.policy");
        /// The codec that batches are stored in; `producer` keeps them as they were sent.
        compression_type: Option<Compression> =
            Setting::new("compression.type", OneOf(CODECS), "producer").topic("compression.type");
        /// The level at which the broker compresses to gzip, from 1 to 9; -1 means 6.
        compression_gzip_level: i32 =
            Setting::new("compression.gzip.level", IntWithin(-1, 9), "-1").topic("compression.gzip.level");
        /// The level at which the broker compresses to lz4. As in Kafka, 9 selects the fast compressor.
        compression_lz4_level: i32 =
            Setting::new("compression.lz4.level", IntWithin(1, 17), "9").topic("compression.lz4.level");
        /// The level at which the broker compresses to zstd.
        compression_zstd_level: i32 =
            Setting::new("compression.zstd.level", IntWithin(-131_072, 22), "3").topic("compression.zstd.level");
        /// How long compaction keeps a tombstone.
        delete_retention_ms: i64 = Setting::new("log.cleaner.delete.retention.ms", Long(0), "86400000")
            .topic("delete.retention.ms");
        /// Whether share groups may write dead letters to the topic.
        takes_dead_letters: bool =
            Setting::of_topic("errors.deadletterqueue.group.enable", Bool).or("false");
        /// The longest that a deleted segment's files stay on disk. They go at once.
        file_delete_delay_ms: i64 = Setting::new("log.segment.delete.delay.ms", Long(0), "60000")
            .topic("file.delete.delay.ms");
        /// Records between fsyncs. With 1, nothing is acknowledged or shown before it is on disk. Internal topics always have 1.
        flush_messages: i64 = Setting::new("log.flush.interval.messages", Long(1), "1")
            .topic("flush.messages");
        /// The longest that a record waits for an fsync, where `flush.messages` is above 1.
        flush_ms: i64 = Setting::unset("log.flush.interval.ms", Long(0))
            .synonyms(const { &[SettingKey::new("log.flush.scheduler.interval.ms", Long(0)).or(NEVER)] })
            .topic("flush.ms");
        /// The bytes a second that a broker fetches for its throttled replicas.
        follower_throttled_rate: i64 = Setting::new("follower.replication.throttled.rate", Long(1), NEVER);
        /// The replicas that are throttled when they follow.
        follower_throttled_replicas: ThrottledReplicas =
            Setting::of_topic("follower.replication.throttled.replicas", Replicas);
        /// Bytes of log between index entries.
        index_interval_bytes: u32 = Setting::new("log.index.interval.bytes", Int(0), "4096")
            .topic("index.interval.bytes");
        /// The bytes a second that a broker sends to followers from its throttled replicas.
        leader_throttled_rate: i64 = Setting::new("leader.replication.throttled.rate", Long(1), NEVER);
        /// The replicas that are throttled when they lead.
        leader_throttled_replicas: ThrottledReplicas =
            Setting::of_topic("leader.replication.throttled.replicas", Replicas);
        /// The size above which a tiered partition's uploaded segments leave the disk; -2 means as `retention.bytes`.
        local_retention_bytes: i64 = Setting::new("log.local.retention.bytes", Long(-2), "-2")
            .topic("local.retention.bytes");
        /// The age at which an uploaded segment leaves the disk; -2 means as `retention.ms`.
        local_retention_ms: i64 = Setting::new("log.local.retention.ms", Long(-2), "-2")
            .topic("local.retention.ms");
        /// The longest that a record waits to be compacted.
        max_compaction_lag_ms: i64 = Setting::new("log.cleaner.max.compaction.lag.ms", Long(1), NEVER)
            .topic("max.compaction.lag.ms");
        /// The largest record in a compressed batch, once decompressed.
        max_decompressed_message_bytes: usize =
            Setting::new("max.decompressed.message.bytes", IntWithin(1, 2_147_483_639), "2147483639")
                .topic("max.decompressed.message.bytes");
        /// The largest batch, as sent.
        max_message_bytes: u32 = Setting::new("message.max.bytes", Int(0), "1048588")
            .topic("max.message.bytes");
        /// The most idempotent producers that a partition remembers. Beyond it, the longest idle is forgotten.
        max_producer_ids_per_partition: usize =
            Setting::new("max.producer.ids.per.partition", Int(1), "100000");
        /// How far ahead of the broker's clock a record's own timestamp may be.
        message_timestamp_after_max_ms: i64 =
            Setting::new("log.message.timestamp.after.max.ms", Long(0), "3600000")
                .topic("message.timestamp.after.max.ms");
        /// How far behind the broker's clock a record's own timestamp may be.
        message_timestamp_before_max_ms: i64 =
            Setting::new("log.message.timestamp.before.max.ms", Long(0), NEVER)
                .topic("message.timestamp.before.max.ms");
        /// Whether records keep the producer's time or get the broker's.
        message_timestamp_type: TimestampType =
            Setting::new("log.message.timestamp.type", OneOf(&["CreateTime", "LogAppendTime"]), "CreateTime")
                .topic("message.timestamp.type");
        /// The share of a log that must be uncompacted before it is compacted.
        min_cleanable_dirty_ratio: f64 = Setting::new("log.cleaner.min.cleanable.ratio", Ratio, "0.5")
            .topic("min.cleanable.dirty.ratio");
        /// How long a record is safe from compaction.
        min_compaction_lag_ms: i64 = Setting::new("log.cleaner.min.compaction.lag.ms", Long(0), "0")
            .topic("min.compaction.lag.ms");
        /// The in-sync replicas that an acks=all write needs, capped at the partition's replicas; if unset, 2 for 3 or more replicas.
        min_insync_replicas: u32 = Setting::new("min.insync.replicas", Int(1), "1")
            .topic("min.insync.replicas");
        /// How long a partition remembers an idempotent producer that has gone quiet.
        producer_id_expiration_ms: i64 = Setting::new("producer.id.expiration.ms", Int(1), "86400000");
        /// How many newer bytes end a segment's wait for its upload; -1 means as `local.retention.bytes`.
        remote_copy_lag_bytes: i64 = Setting::new("log.remote.copy.lag.bytes", Long(-1), "-1")
            .topic("remote.copy.lag.bytes");
        /// The age that ends a segment's wait for its upload; -1 means as `local.retention.ms`.
        remote_copy_lag_ms: i64 = Setting::new("log.remote.copy.lag.ms", Long(-1), "0")
            .topic("remote.copy.lag.ms");
        /// Whether a tiered topic uploads no more. Its remote records stay readable.
        remote_copy_disable: bool = Setting::of_topic("remote.log.copy.disable", Bool).or("false");
        /// Whether `remote.storage.enable` may be turned off, which deletes the remote records.
        remote_delete_on_disable: bool = Setting::of_topic("remote.log.delete.on.disable", Bool).or("false");
        /// Whether the topic is tiered: its closed segments are uploaded to the remote store.
        is_tiered: bool = Setting::of_topic("remote.storage.enable", Bool).or("false");
        /// The size above which a partition's oldest segments are deleted; negative means no limit.
        retention_bytes: i64 = Setting::new("log.retention.bytes", Long(i64::MIN), "-1")
            .topic("retention.bytes");
        /// The age at which a segment is deleted; -1 means no limit.
        retention_ms: i64 = Setting::unset("log.retention.ms", Long(-1))
            .synonyms(const { &[
                SettingKey::new("log.retention.minutes", Int(-1)).times(MINUTE_MS),
                SettingKey::new("log.retention.hours", Int(-1)).times(HOUR_MS).or("168"),
            ] })
            .topic("retention.ms");
        /// The size at which a new segment starts.
        segment_bytes: u32 = Setting::new("log.segment.bytes", Int(1 << 20), "1073741824")
            .topic("segment.bytes");
        /// The size of an index at which a new segment starts.
        segment_index_bytes: u32 = Setting::new("log.index.size.max.bytes", Int(4), "10485760")
            .topic("segment.index.bytes");
        /// The most that is taken off `segment.ms` at random, so that partitions roll apart.
        segment_jitter_ms: i64 = Setting::unset("log.roll.jitter.ms", Long(0))
            .synonyms(const { &[SettingKey::new("log.roll.jitter.hours", Int(0)).times(HOUR_MS).or("0")] })
            .topic("segment.jitter.ms");
        /// The age at which a new segment starts.
        segment_ms: i64 = Setting::unset("log.roll.ms", Long(1))
            .synonyms(const { &[SettingKey::new("log.roll.hours", Int(1)).times(HOUR_MS).or("168")] })
            .topic("segment.ms");
        /// Whether a replica that is out of sync leads when no other can. That loses acknowledged records.
        unclean_leader_election_enable: bool = Setting::new("unclean.leader.election.enable", Bool, "false")
            .topic("unclean.leader.election.enable");
    }
}

/// Settings that say what kind of node this is. They are read once, at the start.
pub(super) const NODE: &[Setting] = &[
    Setting::new(
        "process.roles",
        ListOf(&["broker", "controller"]),
        "broker,controller",
    )
    .doc("With `controller` alone, the node holds no partitions. With a voter list, exactly the voters have that role."),
    Setting::new("controller.listener.names", List, "").doc(
        "Listeners that are not for clients. A node of a cluster meets the others on the first.",
    ),
    Setting::new(PROVIDERS_KEY, List, "")
        .doc("The names of the providers that resolve placeholders."),
];
