//! The membership of a consumer group or a share group, as its records describe it. One copy
//! follows the log, and one runs ahead of it.
//!
//! Each record sets one entry, whatever came before it, so a compacted log gives the same tables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kafka_protocol::protocol::StrBytes;

use crate::coordinator::group::record::consumer::{
    ConsumerGroupRecord, CurrentAssignment, GroupEpoch, MemberProfile, TargetEpoch,
    TopicIdPartitions,
};
use crate::protocol::TopicId;

#[derive(Clone, Default)]
pub(super) struct GroupTables {
    pub group: GroupEpoch,
    pub target: TargetEpoch,
    /// A member exists if and only if it has a profile.
    pub profiles: BTreeMap<StrBytes, Arc<MemberProfile>>,
    pub targets: BTreeMap<StrBytes, Arc<TopicIdPartitions>>,
    pub current_assignments: BTreeMap<StrBytes, Arc<CurrentAssignment>>,
}

impl GroupTables {
    pub fn apply(&mut self, change: ConsumerGroupRecord) {
        match change {
            ConsumerGroupRecord::Epoch(epoch) => self.group = epoch.unwrap_or_default(),
            ConsumerGroupRecord::TargetEpoch(epoch) => self.target = epoch.unwrap_or_default(),
            ConsumerGroupRecord::MemberProfile(id, profile) => set(&mut self.profiles, id, profile),
            ConsumerGroupRecord::Target(id, target) => set(&mut self.targets, id, target),
            ConsumerGroupRecord::CurrentAssignment(id, current) => {
                set(&mut self.current_assignments, id, current)
            }
        }
    }

    pub fn current_assignment(&self, id: &StrBytes) -> Arc<CurrentAssignment> {
        self.current_assignments
            .get(id)
            .cloned()
            .unwrap_or_default()
    }

    pub fn target_of(&self, id: &StrBytes) -> Arc<TopicIdPartitions> {
        self.targets.get(id).cloned().unwrap_or_default()
    }

    /// The group epoch's comes last, as it ends the group.
    pub fn tombstones(&self) -> impl Iterator<Item = ConsumerGroupRecord> {
        let ids = (self.profiles.keys())
            .chain(self.targets.keys())
            .chain(self.current_assignments.keys());
        let members = ids.collect::<BTreeSet<_>>().into_iter();
        (members.flat_map(member_tombstones)).chain([
            ConsumerGroupRecord::TargetEpoch(None),
            ConsumerGroupRecord::Epoch(None),
        ])
    }
}

pub(super) fn member_tombstones(id: &StrBytes) -> [ConsumerGroupRecord; 3] {
    [
        ConsumerGroupRecord::CurrentAssignment(id.clone(), None),
        ConsumerGroupRecord::Target(id.clone(), None),
        ConsumerGroupRecord::MemberProfile(id.clone(), None),
    ]
}

/// Hashes distinct topics, each with a number that stands for its partitions, in any order.
pub(super) fn hash_topics(topics: impl Iterator<Item = (TopicId, u64)>) -> i64 {
    // Topic ids are random, so they need no more mixing than this.
    let hashes = topics.map(|(id, partitions)| {
        let (high, low) = id.0.as_u64_pair();
        ((high ^ low) | 1).wrapping_mul(2 * partitions + 1)
    });
    hashes.fold(0, u64::wrapping_add) as i64
}

fn set<T>(table: &mut BTreeMap<StrBytes, T>, id: StrBytes, value: Option<T>) {
    match value {
        Some(value) => drop(table.insert(id, value)),
        None => drop(table.remove(&id)),
    }
}
