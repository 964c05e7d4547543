//! The `group.*` and `offsets.*` settings that the state machine acts on.

use super::consumer::assignor::ServerAssignor::{self, Range, Uniform};
use crate::config::BrokerConfig;
use crate::coordinator::Now;

#[derive(Clone, Copy, Debug)]
pub struct GroupSettings {
    pub min_session_timeout_ms: i64,
    pub max_session_timeout_ms: i64,
    pub initial_rebalance_delay_ms: i64,
    pub max_members: usize,
    pub max_pending_members: usize,
    pub max_groups: usize,
    pub max_offset_metadata_bytes: usize,
    pub offsets_retention_ms: i64,
    pub retention_check_interval_ms: i64,
    pub consumer: ConsumerSettings,
    pub share: ShareSettings,
}

/// The `group.share.*` settings of membership.
#[derive(Clone, Copy, Debug)]
pub struct ShareSettings {
    pub session_timeout_ms: i64,
    pub heartbeat_interval_ms: i32,
    pub assignment_interval_ms: i64,
    pub max_members: usize,
}

/// The `group.consumer.*` settings.
#[derive(Clone, Copy, Debug)]
pub struct ConsumerSettings {
    pub session_timeout_ms: i64,
    pub heartbeat_interval_ms: i32,
    pub assignment_interval_ms: i64,
    pub max_members: usize,
    /// The first is the default.
    pub assignors: &'static [ServerAssignor],
    pub migration: MigrationPolicy,
}

/// Whether a non-empty group may upgrade to the consumer protocol, and downgrade to the classic
/// one.
#[derive(Clone, Copy, Debug)]
pub struct MigrationPolicy {
    pub upgrade: bool,
    pub downgrade: bool,
}

impl GroupSettings {
    /// With the times that the group `id` has of its own.
    pub fn of_group(mut self, id: &str, now: Now<'_>) -> Self {
        let (own, consumer) = (now.topics.group_config(id), &mut self.consumer);
        let or = |own: Option<i32>, inherited: i64| own.map_or(inherited, i64::from);
        consumer.session_timeout_ms = or(own.session_timeout_ms, consumer.session_timeout_ms);
        consumer.assignment_interval_ms =
            or(own.assignment_interval_ms, consumer.assignment_interval_ms);
        consumer.heartbeat_interval_ms = own
            .heartbeat_interval_ms
            .unwrap_or(consumer.heartbeat_interval_ms);
        self
    }
}

impl ShareSettings {
    /// With the times that are in effect for the group `id`.
    pub fn of_group(self, id: &str, now: Now<'_>) -> Self {
        now.topics.share_config(id).map_or(self, |own| Self {
            session_timeout_ms: own.session_timeout_ms.into(),
            heartbeat_interval_ms: own.heartbeat_interval_ms,
            assignment_interval_ms: own.assignment_interval_ms.into(),
            ..self
        })
    }
}

impl From<&BrokerConfig> for GroupSettings {
    fn from(config: &BrokerConfig) -> Self {
        let policy = config.group_consumer_migration_policy.as_deref();
        Self {
            min_session_timeout_ms: config.group_min_session_timeout_ms,
            max_session_timeout_ms: config.group_max_session_timeout_ms,
            initial_rebalance_delay_ms: config.group_initial_rebalance_delay_ms,
            max_members: config.group_max_size,
            max_pending_members: config.group_max_pending_members,
            max_groups: config.max_groups_per_partition,
            max_offset_metadata_bytes: config.offset_metadata_max_bytes,
            offsets_retention_ms: config.offsets_retention_minutes * 60_000,
            retention_check_interval_ms: config.offsets_retention_check_interval_ms,
            consumer: ConsumerSettings {
                session_timeout_ms: config.group_consumer_session_timeout_ms,
                heartbeat_interval_ms: config.group_consumer_heartbeat_interval_ms,
                assignment_interval_ms: config.group_consumer_assignment_interval_ms,
                max_members: config.group_consumer_max_size,
                assignors: match config.group_consumer_assignors.as_deref() {
                    Some("uniform") => &[Uniform],
                    Some("range") => &[Range],
                    Some("range,uniform") => &[Range, Uniform],
                    _ => &[Uniform, Range],
                },
                migration: MigrationPolicy {
                    upgrade: matches!(policy, Some("bidirectional" | "upgrade")),
                    downgrade: matches!(policy, Some("bidirectional" | "downgrade")),
                },
            },
            share: ShareSettings {
                session_timeout_ms: config.group_share_session_timeout_ms.into(),
                heartbeat_interval_ms: config.group_share_heartbeat_interval_ms,
                assignment_interval_ms: config.group_share_assignment_interval_ms.into(),
                max_members: config.group_share_max_size,
            },
        }
    }
}
