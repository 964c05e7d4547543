//! Feature levels, by which clients and tools decide what a cluster can do.

use super::ClusterImage;

pub struct Feature {
    pub name: &'static str,
    pub lowest: i16,
    /// Also the level of a cluster that has set none.
    pub highest: i16,
}

const fn feature(name: &'static str, lowest: i16, highest: i16) -> Feature {
    Feature {
        name,
        lowest,
        highest,
    }
}

const GROUP_VERSION: &str = "group.version";
const SHARE_VERSION: &str = "share.version";
/// 1 if the voters change on request. It follows from the settings.
pub(in crate::metadata) const KRAFT_VERSION: &str = "kraft.version";
/// The level of Kafka 4.4's `metadata.version`, 4.4-IV2.
const KAFKA_4_4: i16 = 33;
/// Hidden from clients. Until it is 2, some node may be unable to read the records of format 2.
pub const FORMAT: &str = "hayase.format";
/// Clients take the features with the highest epoch, and an earlier release gives 1.
const FIRST_EPOCH: i64 = 2;

pub const FEATURES: &[Feature] = &[
    feature("eligible.leader.replicas.version", 1, 1),
    feature(GROUP_VERSION, 0, 1),
    feature(KRAFT_VERSION, 0, 1),
    feature("metadata.version", KAFKA_4_4, KAFKA_4_4),
    feature(SHARE_VERSION, 0, 2),
    feature("transaction.version", 0, 2),
];

impl ClusterImage {
    /// 0 for an unknown feature.
    pub fn feature_level(&self, name: &str) -> i16 {
        let known = || FEATURES.iter().find(|it| it.name == name);
        match self.features.get(name) {
            _ if name == KRAFT_VERSION => self.local.has_dynamic_quorum().into(),
            Some(stored) => stored.level,
            None => known().map_or(0, |it| it.highest),
        }
    }

    pub fn features_epoch(&self) -> i64 {
        (self.features.values().map(|it| it.epoch)).fold(FIRST_EPOCH, i64::max)
    }

    pub fn has_format_2(&self) -> bool {
        self.local.is_alone() || self.feature_level(FORMAT) >= 2
    }

    /// Whether share groups are served. A node of an earlier release could not load their records.
    pub fn has_share_groups(&self) -> bool {
        self.has_format_2() && self.feature_level(SHARE_VERSION) > 0
    }

    /// A controller of an earlier release could not read the brokers' reports.
    pub fn rebalances_by_itself(&self) -> bool {
        self.local.auto_rebalance_enable && self.has_format_2()
    }

    /// Whether groups may use the consumer protocol of KIP-848.
    pub fn has_consumer_groups(&self) -> bool {
        let protocols = self.local.group_coordinator_rebalance_protocols.as_ref();
        protocols.is_some_and(|it| it.contains("consumer")) && self.feature_level(GROUP_VERSION) > 0
    }
}
