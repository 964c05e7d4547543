//! Indexes over a consumer group's members, maintained incrementally so that a heartbeat need not
//! scan the group.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use kafka_protocol::protocol::StrBytes;

use crate::coordinator::group::record::consumer::{
    ConsumerGroupRecord, CurrentAssignment, MemberProfile, Subscription, TopicIdPartition,
};
use crate::coordinator::group::tables::GroupTables;

#[derive(Default)]
pub(super) struct MemberIndex {
    /// The member id of each `group.instance.id`.
    pub instances: HashMap<StrBytes, StrBytes>,
    pub subscribers: BTreeMap<Arc<Subscription>, BTreeSet<StrBytes>>,
    pub classic_members: usize,
    /// How many members own each partition. More than one only if a classic leader assigned it so.
    owner_counts: HashMap<TopicIdPartition, u32>,
}

impl MemberIndex {
    pub fn of(tables: &GroupTables) -> Self {
        let mut index = Self::default();
        for (id, profile) in &tables.profiles {
            index.add(id, profile);
        }
        for current in tables.current_assignments.values() {
            index.add_owner(current);
        }
        index
    }

    /// Call before applying `change` to `tables`.
    pub fn update(&mut self, tables: &GroupTables, change: &ConsumerGroupRecord) {
        match change {
            ConsumerGroupRecord::MemberProfile(id, new) => {
                if let Some(old) = tables.profiles.get(id) {
                    self.remove(id, old);
                }
                if let Some(new) = new {
                    self.add(id, new);
                }
            }
            ConsumerGroupRecord::CurrentAssignment(id, new) => {
                if let Some(new) = new {
                    self.add_owner(new);
                }
                if let Some(old) = tables.current_assignments.get(id) {
                    self.remove_owner(old);
                }
            }
            ConsumerGroupRecord::Epoch(_)
            | ConsumerGroupRecord::TargetEpoch(_)
            | ConsumerGroupRecord::Target(..) => {}
        }
    }

    pub fn is_owned(&self, partition: &TopicIdPartition) -> bool {
        self.owner_counts.contains_key(partition)
    }

    fn add(&mut self, id: &StrBytes, profile: &MemberProfile) {
        if let Some(instance_id) = &profile.instance_id {
            self.instances.insert(instance_id.clone(), id.clone());
        }
        let subscribers = self.subscribers.entry(profile.subscription.clone());
        subscribers.or_default().insert(id.clone());
        self.classic_members += usize::from(profile.classic.is_some());
    }

    fn remove(&mut self, id: &StrBytes, profile: &MemberProfile) {
        if let Some(instance_id) = &profile.instance_id {
            self.instances.remove(instance_id);
        }
        if let Some(subscribers) = self.subscribers.get_mut(&profile.subscription) {
            subscribers.remove(id);
            if subscribers.is_empty() {
                self.subscribers.remove(&profile.subscription);
            }
        }
        self.classic_members -= usize::from(profile.classic.is_some());
    }

    fn add_owner(&mut self, current: &CurrentAssignment) {
        for &partition in current.assigned.keys().chain(current.revoking.keys()) {
            *self.owner_counts.entry(partition).or_default() += 1;
        }
    }

    fn remove_owner(&mut self, current: &CurrentAssignment) {
        for partition in current.assigned.keys().chain(current.revoking.keys()) {
            match self.owner_counts.get_mut(partition) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.owner_counts.remove(partition)),
            }
        }
    }
}
