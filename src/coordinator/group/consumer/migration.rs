//! The records that turn a classic group into a consumer group, and back. The coordinator writes
//! them as one batch, and lets nothing change the group meanwhile.

use std::sync::Arc;

use kafka_protocol::messages::ConsumerProtocolAssignment;

use super::Consumers;
use super::classic::{by_id, translate};
use crate::coordinator::group::GroupSettings;
use crate::coordinator::group::classic::{CONSUMER, Classic, vote};
use crate::coordinator::group::record::consumer::{
    Change, GroupEpoch, Holding, Partitions, Progress, TargetEpoch,
};
use crate::coordinator::group::record::{StoredGroup, StoredMember};
use crate::coordinator::{Now, TopicLookup};
use crate::protocol::frame::decode_consumer_payload;

/// A member's epoch is never 0, which means joining.
const FIRST_EPOCH: i32 = 1;

/// The consumer group that takes over from `group`, or why there can be none.
pub(in crate::coordinator::group) fn upgrade(
    group: &Classic,
    settings: &GroupSettings,
    topics: &dyn TopicLookup,
) -> Result<Vec<Change>, &'static str> {
    let mut epoch = FIRST_EPOCH;
    if !group.is_empty() {
        if !settings.consumer.migration.up {
            return Err("group.consumer.migration.policy forbids it");
        } else if !group.is_of_consumers() {
            return Err("its members are not consumers");
        } else if group.members().count() > settings.consumer.max_members {
            return Err("it is larger than group.consumer.max.size");
        }
        epoch = epoch.max(group.generation());
    }
    let mut changes = vec![
        Change::Epoch(Some(GroupEpoch {
            epoch,
            topics_hash: 0,
        })),
        Change::TargetEpoch(Some(TargetEpoch { epoch, made_ms: 0 })),
    ];
    let unreadable = "a member's metadata is not a consumer's";
    for (id, offer, assignment) in group.members() {
        let (profile, owned) = translate(offer, topics).ok_or(unreadable)?;
        let mut assigned = Partitions::new();
        if !assignment.is_empty() {
            let (_, assignment): (_, ConsumerProtocolAssignment) =
                decode_consumer_payload(assignment.clone()).map_err(|_| unreadable)?;
            if assignment.user_data.is_some_and(|data| !data.is_empty()) {
                return Err("its assignor sends the members data of its own, which would be lost");
            }
            let named = assignment.assigned_partitions.iter();
            assigned = by_id(named.map(|it| (&it.topic, &it.partitions)), topics);
        }
        // A cooperative member reads what it was told to give up until it next joins.
        let revoking = &owned - &assigned;
        let holding = Holding {
            epoch,
            previous_epoch: epoch,
            progress: match revoking.is_empty() {
                true => Progress::Stable,
                false => Progress::Revoking,
            },
            assigned: assigned.iter().map(|&it| (it, epoch)).collect(),
            revoking: revoking.into_iter().map(|it| (it, epoch)).collect(),
        };
        changes.extend([
            Change::Profile(id.clone(), Some(Arc::new(profile))),
            Change::Target(id.clone(), Some(Arc::new(assigned))),
            Change::Holding(id.clone(), Some(Arc::new(holding))),
        ]);
    }
    Ok(changes)
}

impl Consumers {
    /// The classic group that this one should now become, if only classic members are left. It has
    /// no leader, which makes it rebalance.
    pub fn downgrade(&self, settings: &GroupSettings, now: Now<'_>) -> Option<StoredGroup> {
        let profiles = &self.live.profiles;
        if self.index.classic_members < profiles.len()
            || profiles.len() > settings.max_members
            || !settings.consumer.migration.down
            || now.monotonic_ms < self.next_downgrade_ms
        {
            return None;
        }
        // A member in another epoch would be fenced, and lose its last commit. It soon catches up.
        let mut epochs = self.live.holdings.values().map(|holding| holding.epoch);
        let generation = epochs.next()?;
        if epochs.any(|epoch| epoch != generation) {
            return None;
        }
        let name = vote(self.classic_offers(), None)?;
        let members = profiles.iter().map(|(id, profile)| {
            let classic = profile.classic.as_ref()?;
            let protocol = classic.protocols.iter().find(|it| it.name == *name)?;
            Some(StoredMember {
                id: id.clone(),
                instance_id: profile.instance_id.clone(),
                client_id: profile.client_id.clone(),
                client_host: profile.client_host.clone(),
                rebalance_timeout_ms: profile.rebalance_timeout_ms,
                session_timeout_ms: classic.session_timeout_ms,
                subscription: protocol.metadata.clone(),
                assignment: self.classic_assignment(id, protocol, now.topics),
            })
        });
        Some(StoredGroup {
            protocol_type: CONSUMER,
            generation,
            protocol: Some(name.clone()),
            leader: None,
            state_since_ms: Some(now.wall_ms),
            members: members.collect::<Option<_>>()?,
        })
    }
}
