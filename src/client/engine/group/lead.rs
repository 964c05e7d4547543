//! The group leader's part of a rebalance: computing the assignment.

use std::collections::BTreeMap;

use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{ConsumerProtocolSubscription, JoinGroupResponse};

use super::super::wire::text;
use super::messages::encode_assignment;
use super::{GroupMember, MemberPhase};
use crate::client::Error;
use crate::client::assignor::Subscriber;
use crate::protocol::frame::decode_consumer_payload;

impl GroupMember {
    /// Starts looking up the topics of all members.
    pub(super) fn start_leading(&mut self, reply: JoinGroupResponse) -> Result<(), Error> {
        let chosen = reply.protocol_name.unwrap_or_default();
        let assignor = *(self.config.assignors.iter())
            .find(|assignor| assignor.name() == chosen.as_str())
            .ok_or_else(|| {
                Error::protocol(format!(
                    "the group chose the assignor {chosen:?}, which was not offered"
                ))
            })?;
        let mut members = Vec::new();
        for member in reply.members {
            // A member whose subscription cannot be read gets nothing, and the rest go on.
            let topics = decode_consumer_payload::<ConsumerProtocolSubscription>(member.metadata)
                .map_or_else(|_| Vec::new(), |(_, subscription)| subscription.topics);
            for topic in &topics {
                self.cluster.topic(topic);
            }
            members.push(Subscriber {
                member_id: member.member_id.to_string(),
                instance_id: member.group_instance_id.map(|id| id.to_string()),
                topics: topics.iter().map(ToString::to_string).collect(),
            });
        }
        self.phase = MemberPhase::Assign {
            assignor,
            members,
            metadata_version: self.cluster.refresh_metadata(),
        };
        Ok(())
    }

    /// Computes the assignment once the metadata is fresh, and starts a rebalance when a topic
    /// appears or grows.
    pub(super) fn lead(&mut self) -> Result<(), Error> {
        if let MemberPhase::Assign {
            metadata_version, ..
        } = self.phase
        {
            let is_fresh = self.cluster.has_metadata(metadata_version);
            // The whole group waits for its leader, so a leader that cannot get metadata leaves the
            // group.
            if !is_fresh.inspect_err(|_| self.phase = MemberPhase::Leave)? {
                return Ok(());
            }
        }
        let topics = &self.cluster.topics;
        let count = |name: &str| {
            topics
                .find(name)
                .map_or(0, |key| topics[key].leaders.len() as i32)
        };
        match &self.phase {
            MemberPhase::Assign {
                assignor, members, ..
            } => {
                let names = members.iter().flat_map(|member| &member.topics);
                let counts: BTreeMap<_, _> =
                    names.map(|name| (name.clone(), count(name))).collect();
                let assignments =
                    members
                        .iter()
                        .zip(assignor.assign(members, &counts))
                        .map(|(member, share)| {
                            let assignment = SyncGroupRequestAssignment::default()
                                .with_member_id(text(&member.member_id));
                            Ok(assignment.with_assignment(encode_assignment(&share)?))
                        });
                self.phase = MemberPhase::Sync(assignments.collect::<Result<_, Error>>()?);
                self.assigned_partition_counts = counts;
            }
            MemberPhase::Stable
                if self
                    .assigned_partition_counts
                    .iter()
                    .any(|(name, shared)| count(name) != *shared) =>
            {
                self.revoke()
            }
            _ => {}
        }
        Ok(())
    }
}
