//! One member of a classic group, and the selection of a protocol that all members support.

use std::collections::BTreeSet;

use bytes::Bytes;
use foldhash::HashMap;
use kafka_protocol::messages::{
    ConsumerProtocolSubscription, JoinGroupResponse, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;

use crate::coordinator::group::activity::MemberName;
use crate::coordinator::group::record::{MemberProtocol, StoredMember};
use crate::coordinator::{ReplySender, answer};
use crate::protocol::ErrorCode;
use crate::protocol::frame::decode_consumer_payload;

/// The member's fields from its JoinGroup.
pub(in crate::coordinator::group) struct JoinProfile {
    pub instance_id: Option<StrBytes>,
    pub client_id: StrBytes,
    pub client_host: StrBytes,
    pub session_timeout_ms: i32,
    pub rebalance_timeout_ms: i32,
    /// Most preferred first.
    pub protocols: Vec<MemberProtocol>,
}

impl JoinProfile {
    pub(super) fn name<'a>(&'a self, id: &'a str) -> MemberName<'a> {
        MemberName {
            id,
            instance_id: self.instance_id.as_deref(),
            client_id: &self.client_id,
            client_host: &self.client_host,
        }
    }

    /// The topics of a consumer's preferred protocol. Its other metadata changes with its assignment.
    pub(super) fn topics(&self) -> Option<BTreeSet<StrBytes>> {
        let metadata = self.protocols.first()?.metadata.clone();
        let (_, subscription): (_, ConsumerProtocolSubscription) =
            decode_consumer_payload(metadata).ok()?;
        Some(subscription.topics.into_iter().collect())
    }

    pub fn offer(&self) -> &[MemberProtocol] {
        &self.protocols
    }

    pub fn metadata(&self, protocol: Option<&StrBytes>) -> Option<&Bytes> {
        let chosen = self.protocols.iter().find(|p| Some(&p.name) == protocol);
        chosen.map(|protocol| &protocol.metadata)
    }

    pub fn stored(
        &self,
        id: &StrBytes,
        protocol: Option<&StrBytes>,
        assignment: Bytes,
    ) -> StoredMember {
        StoredMember {
            id: id.clone(),
            instance_id: self.instance_id.clone(),
            client_id: self.client_id.clone(),
            client_host: self.client_host.clone(),
            rebalance_timeout_ms: self.rebalance_timeout_ms,
            session_timeout_ms: self.session_timeout_ms,
            subscription: self.metadata(protocol).cloned().unwrap_or_default(),
            assignment,
        }
    }
}

pub(super) struct ClassicMember {
    pub profile: JoinProfile,
    pub assignment: Bytes,
    /// Its parked JoinGroup.
    pub joining: Option<ReplySender<JoinGroupResponse>>,
    /// Its parked SyncGroup.
    pub syncing: Option<ReplySender<SyncGroupResponse>>,
    /// The member has not yet sent SyncGroup in this generation.
    pub is_sync_pending: bool,
    /// The timeout of a member that has not completed a join. Its client may be long gone, and
    /// cannot send LeaveGroup because it does not know its member id.
    pub first_join_deadline_ms: Option<i64>,
    /// On the monotonic clock. Other requests count as heartbeats too.
    pub last_heartbeat_ms: i64,
}

impl ClassicMember {
    pub fn new(profile: JoinProfile) -> Self {
        Self {
            profile,
            assignment: Bytes::new(),
            joining: None,
            syncing: None,
            is_sync_pending: false,
            first_join_deadline_ms: None,
            last_heartbeat_ms: 0,
        }
    }

    pub fn restore(stored: StoredMember, protocol: StrBytes) -> Self {
        let profile = JoinProfile {
            instance_id: stored.instance_id,
            client_id: stored.client_id,
            client_host: stored.client_host,
            session_timeout_ms: stored.session_timeout_ms,
            rebalance_timeout_ms: stored.rebalance_timeout_ms,
            protocols: vec![MemberProtocol {
                name: protocol,
                metadata: stored.subscription,
            }],
        };
        Self {
            assignment: stored.assignment,
            ..Self::new(profile)
        }
    }

    /// A member cannot send heartbeats while its request is parked, so the session timeout is
    /// suspended meanwhile.
    pub fn deadline_ms(&self) -> Option<i64> {
        let is_parked = self.joining.is_some() || self.syncing.is_some();
        let session_ends_ms = self.last_heartbeat_ms + i64::from(self.profile.session_timeout_ms);
        (self.first_join_deadline_ms).or((!is_parked).then_some(session_ends_ms))
    }

    pub fn fail_parked_requests(&mut self, error: ErrorCode) {
        if let Some(reply) = self.joining.take() {
            answer(reply, Err(error));
        }
        if let Some(reply) = self.syncing.take() {
            answer(reply, Err(error));
        }
    }
}

/// Of the protocols that every member supports, the one that most members prefer. A tie goes to
/// `current`, and then by the first member's order. `None` if no protocol is common to all.
pub(in crate::coordinator::group) fn select_protocol<'a>(
    offers: impl Iterator<Item = &'a [MemberProtocol]> + Clone,
    current: Option<&StrBytes>,
) -> Option<&'a StrBytes> {
    #[derive(Default)]
    struct VoteCount {
        offers: usize,
        votes: usize,
    }

    let first = offers.clone().next()?;
    let names = first.iter().map(|protocol| &protocol.name);
    let mut tallies: HashMap<_, _> = names.clone().map(|n| (n, VoteCount::default())).collect();
    let mut voters = 0;
    for offer in offers.clone() {
        for protocol in offer {
            // The comparison counts a name once, however often a member lists it.
            if let Some(tally) = tallies.get_mut(&protocol.name)
                && tally.offers == voters
            {
                tally.offers += 1;
            }
        }
        voters += 1;
    }
    tallies.retain(|_, tally| tally.offers == voters);
    for offer in offers {
        let choice = offer
            .iter()
            .find(|protocol| tallies.contains_key(&protocol.name))?;
        tallies.get_mut(&choice.name)?.votes += 1;
    }
    names.rev().max_by_key(|&name| {
        let votes = tallies.get(name).map(|tally| tally.votes);
        (votes, Some(name) == current)
    })
}
