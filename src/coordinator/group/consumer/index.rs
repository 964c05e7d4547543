//! What a heartbeat has to know of the whole group, kept up to date so that it need not look at
//! every member.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use kafka_protocol::protocol::StrBytes;

use super::tables::Tables;
use crate::coordinator::group::record::consumer::{
    Change, Holding, Partition, Profile, Subscription,
};

#[derive(Default)]
pub(super) struct Index {
    /// The member id of each `group.instance.id`.
    pub instances: HashMap<StrBytes, StrBytes>,
    pub subscribers: BTreeMap<Arc<Subscription>, BTreeSet<StrBytes>>,
    pub classic_members: usize,
    /// How many members hold a partition. More than one only if a classic leader had it so.
    holders: HashMap<Partition, u32>,
}

impl Index {
    pub fn of(tables: &Tables) -> Self {
        let mut index = Self::default();
        for (id, profile) in &tables.profiles {
            index.add(id, profile);
        }
        for holding in tables.holdings.values() {
            index.hold(holding);
        }
        index
    }

    /// Call before `tables` take the change.
    pub fn follow(&mut self, tables: &Tables, change: &Change) {
        match change {
            Change::Profile(id, new) => {
                if let Some(old) = tables.profiles.get(id) {
                    self.remove(id, old);
                }
                if let Some(new) = new {
                    self.add(id, new);
                }
            }
            Change::Holding(id, new) => {
                if let Some(new) = new {
                    self.hold(new);
                }
                if let Some(old) = tables.holdings.get(id) {
                    self.release(old);
                }
            }
            Change::Epoch(_) | Change::TargetEpoch(_) | Change::Target(..) => {}
        }
    }

    pub fn is_held(&self, partition: &Partition) -> bool {
        self.holders.contains_key(partition)
    }

    fn add(&mut self, id: &StrBytes, profile: &Profile) {
        if let Some(instance_id) = &profile.instance_id {
            self.instances.insert(instance_id.clone(), id.clone());
        }
        let subscribers = self.subscribers.entry(profile.subscription.clone());
        subscribers.or_default().insert(id.clone());
        self.classic_members += usize::from(profile.classic.is_some());
    }

    fn remove(&mut self, id: &StrBytes, profile: &Profile) {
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

    fn hold(&mut self, holding: &Holding) {
        for &partition in holding.assigned.keys().chain(holding.revoking.keys()) {
            *self.holders.entry(partition).or_default() += 1;
        }
    }

    fn release(&mut self, holding: &Holding) {
        for partition in holding.assigned.keys().chain(holding.revoking.keys()) {
            match self.holders.get_mut(partition) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.holders.remove(partition)),
            }
        }
    }
}
