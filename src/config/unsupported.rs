//! The values of Kafka's settings that ask for behaviour that Hayase lacks, and why each is refused.

use super::list::items;
use crate::security;

const NO_PLUG_INS: &str = "it names a Java plug-in, and Hayase runs none";
const JMX_REPORTER: &str = "org.apache.kafka.common.metrics.JmxReporter";
pub(super) const RACK_SELECTOR: &str = "org.apache.kafka.common.replica.RackAwareReplicaSelector";

pub(super) struct Unsupported {
    pub keys: &'static [&'static str],
    /// The values that are accepted, besides an empty one. Of a list, each item must be among them.
    pub accepted: &'static [&'static str],
    pub reason: &'static str,
}

const fn row(
    keys: &'static [&'static str],
    accepted: &'static [&'static str],
    reason: &'static str,
) -> Unsupported {
    Unsupported {
        keys,
        accepted,
        reason,
    }
}

/// The classes that [`security::is_unsupported`] knows come on top of these.
pub(super) const UNSUPPORTED: &[Unsupported] = &[
    row(
        &[
            "alter.config.policy.class.name",
            "client.quota.callback.class",
            "create.topic.policy.class.name",
            "group.streams.topology.description.plugin.class",
            "kafka.metrics.reporters",
            "remote.log.storage.manager.class.name",
        ],
        &[],
        NO_PLUG_INS,
    ),
    row(&["metric.reporters"], &[JMX_REPORTER], NO_PLUG_INS),
    row(
        &["replica.selector.class"],
        &[
            RACK_SELECTOR,
            "org.apache.kafka.common.replica.LeaderSelector",
        ],
        NO_PLUG_INS,
    ),
    row(
        &["remote.log.metadata.manager.class.name"],
        &["org.apache.kafka.server.log.remote.metadata.storage.TopicBasedRemoteLogMetadataManager"],
        NO_PLUG_INS,
    ),
    row(
        &["delegation.token.secret.key"],
        &[],
        "there are no delegation tokens",
    ),
    row(
        &["log.message.timestamp.difference.max.ms"],
        &[super::setting::NEVER],
        "Kafka 4 ignores it too; set log.message.timestamp.before.max.ms and .after.max.ms",
    ),
];

/// Why this checked value of a broker's or a topic's key is refused.
pub(super) fn refusal(key: &str, value: &str) -> Option<&'static str> {
    let is_refused = |row: &&Unsupported| {
        row.keys.contains(&key) && !items(value).all(|item| row.accepted.contains(&item))
    };
    match (key, value) {
        ("compression.gzip.level", "0") => Some("the levels are 1 to 9, and -1"),
        ("log.cleaner.threads", "0") => Some("to stop compaction, set log.cleaner.enable=false"),
        _ if security::is_unsupported(key, value) => Some(security::UNSUPPORTED_REASON),
        _ => UNSUPPORTED.iter().find(is_refused).map(|row| row.reason),
    }
}
