//! A consumer group as its records describe it. One copy follows the log, and one runs ahead of it.
//!
//! Each record sets one entry, whatever came before it, so a compacted log gives the same tables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kafka_protocol::protocol::StrBytes;

use crate::coordinator::group::record::consumer::{
    Change, GroupEpoch, Holding, Partitions, Profile, TargetEpoch,
};

#[derive(Clone, Default)]
pub(super) struct Tables {
    pub group: GroupEpoch,
    pub target: TargetEpoch,
    /// The members are those who have a profile.
    pub profiles: BTreeMap<StrBytes, Arc<Profile>>,
    pub targets: BTreeMap<StrBytes, Arc<Partitions>>,
    pub holdings: BTreeMap<StrBytes, Arc<Holding>>,
}

impl Tables {
    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Epoch(epoch) => self.group = epoch.unwrap_or_default(),
            Change::TargetEpoch(epoch) => self.target = epoch.unwrap_or_default(),
            Change::Profile(id, profile) => set(&mut self.profiles, id, profile),
            Change::Target(id, target) => set(&mut self.targets, id, target),
            Change::Holding(id, holding) => set(&mut self.holdings, id, holding),
        }
    }

    pub fn holding(&self, id: &StrBytes) -> Arc<Holding> {
        self.holdings.get(id).cloned().unwrap_or_default()
    }

    pub fn target_of(&self, id: &StrBytes) -> Arc<Partitions> {
        self.targets.get(id).cloned().unwrap_or_default()
    }

    /// The group epoch's comes last, as it ends the group.
    pub fn tombstones(&self) -> impl Iterator<Item = Change> {
        let ids = (self.profiles.keys())
            .chain(self.targets.keys())
            .chain(self.holdings.keys());
        let members = ids.collect::<BTreeSet<_>>().into_iter();
        (members.flat_map(member_tombstones))
            .chain([Change::TargetEpoch(None), Change::Epoch(None)])
    }
}

pub(super) fn member_tombstones(id: &StrBytes) -> [Change; 3] {
    [
        Change::Holding(id.clone(), None),
        Change::Target(id.clone(), None),
        Change::Profile(id.clone(), None),
    ]
}

fn set<T>(table: &mut BTreeMap<StrBytes, T>, id: StrBytes, value: Option<T>) {
    match value {
        Some(value) => drop(table.insert(id, value)),
        None => drop(table.remove(&id)),
    }
}
