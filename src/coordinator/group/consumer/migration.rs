//! The records that upgrade a classic group to a consumer group, and downgrade it again. The
//! coordinator writes them as one batch, and defers other changes to the group meanwhile.

use std::sync::Arc;

use kafka_protocol::messages::ConsumerProtocolAssignment;

use super::ConsumerGroup;
use super::classic::{by_id, to_member_profile};
use crate::coordinator::group::GroupSettings;
use crate::coordinator::group::classic::{CONSUMER, ClassicGroup, select_protocol};
use crate::coordinator::group::record::consumer::{
    ConsumerGroupRecord, CurrentAssignment, GroupEpoch, ReconciliationState, TargetEpoch,
    TopicIdPartitions,
};
use crate::coordinator::group::record::{StoredGroup, StoredMember};
use crate::coordinator::{Now, TopicLookup};
use crate::protocol::frame::decode_consumer_payload;

/// A member's epoch is never 0, which means joining.
const FIRST_EPOCH: i32 = 1;

/// The records of the consumer group that replaces `group`, or the reason why it cannot be
/// upgraded.
pub(in crate::coordinator::group) fn upgrade(
    group: &ClassicGroup,
    settings: &GroupSettings,
    topics: &dyn TopicLookup,
) -> Result<Vec<ConsumerGroupRecord>, &'static str> {
    let mut epoch = FIRST_EPOCH;
    if !group.is_empty() {
        if !settings.consumer.migration.upgrade {
            return Err("group.consumer.migration.policy forbids it");
        } else if !group.is_of_consumers() {
            return Err("its members are not consumers");
        } else if group.members().count() > settings.consumer.max_members {
            return Err("it is larger than group.consumer.max.size");
        }
        epoch = epoch.max(group.generation());
    }
    let mut changes = vec![
        ConsumerGroupRecord::Epoch(Some(GroupEpoch {
            epoch,
            topics_hash: 0,
        })),
        ConsumerGroupRecord::TargetEpoch(Some(TargetEpoch {
            epoch,
            assigned_at_ms: 0,
        })),
    ];
    let unreadable = "a member's metadata is not a consumer's";
    for (id, offer, assignment) in group.members() {
        let (profile, owned) = to_member_profile(offer, topics).ok_or(unreadable)?;
        let mut assigned = TopicIdPartitions::new();
        if !assignment.is_empty() {
            let (_, assignment): (_, ConsumerProtocolAssignment) =
                decode_consumer_payload(assignment.clone()).map_err(|_| unreadable)?;
            if assignment.user_data.is_some_and(|data| !data.is_empty()) {
                return Err("its assignor sends the members data of its own, which would be lost");
            }
            let named = assignment.assigned_partitions.iter();
            assigned = by_id(named.map(|it| (&it.topic, &it.partitions)), topics);
        }
        // A cooperative member keeps reading its revoked partitions until it rejoins.
        let revoking = &owned - &assigned;
        let current = CurrentAssignment {
            epoch,
            previous_epoch: epoch,
            state: match revoking.is_empty() {
                true => ReconciliationState::Stable,
                false => ReconciliationState::UnrevokedPartitions,
            },
            assigned: assigned.iter().map(|&it| (it, epoch)).collect(),
            revoking: revoking.into_iter().map(|it| (it, epoch)).collect(),
        };
        changes.extend([
            ConsumerGroupRecord::MemberProfile(id.clone(), Some(Arc::new(profile))),
            ConsumerGroupRecord::Target(id.clone(), Some(Arc::new(assigned))),
            ConsumerGroupRecord::CurrentAssignment(id.clone(), Some(Arc::new(current))),
        ]);
    }
    Ok(changes)
}

impl ConsumerGroup {
    /// The classic group to downgrade to, if only classic members remain. It has no leader, which
    /// triggers a rebalance.
    pub fn downgrade(&self, settings: &GroupSettings, now: Now<'_>) -> Option<StoredGroup> {
        let profiles = &self.live.profiles;
        if self.index.classic_members < profiles.len()
            || profiles.len() > settings.max_members
            || !settings.consumer.migration.downgrade
            || now.monotonic_ms < self.next_downgrade_ms
        {
            return None;
        }
        // A member in another epoch would be fenced and lose its last commit, so wait until the
        // epochs agree.
        let mut epochs = self
            .live
            .current_assignments
            .values()
            .map(|current| current.epoch);
        let generation = epochs.next()?;
        if epochs.any(|epoch| epoch != generation) {
            return None;
        }
        let name = select_protocol(self.classic_offers(), None)?;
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
