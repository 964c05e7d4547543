//! One member of a classic group, and the choice of a protocol that all members speak.

use bytes::Bytes;
use foldhash::HashMap;
use kafka_protocol::messages::{JoinGroupResponse, SyncGroupResponse};
use kafka_protocol::protocol::StrBytes;

use crate::coordinator::group::record::{Protocol, StoredMember};
use crate::coordinator::{ReplySender, answer};
use crate::protocol::ErrorCode;

/// What a member says of itself when it joins.
pub(in crate::coordinator::group) struct Profile {
    pub instance_id: Option<StrBytes>,
    pub client_id: StrBytes,
    pub client_host: StrBytes,
    pub session_timeout_ms: i32,
    pub rebalance_timeout_ms: i32,
    /// Most preferred first.
    pub protocols: Vec<Protocol>,
}

impl Profile {
    pub fn offer(&self) -> &[Protocol] {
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

pub(super) struct Member {
    pub profile: Profile,
    pub assignment: Bytes,
    /// Its parked JoinGroup.
    pub joining: Option<ReplySender<JoinGroupResponse>>,
    /// Its parked SyncGroup.
    pub syncing: Option<ReplySender<SyncGroupResponse>>,
    /// It has not yet asked for this generation's assignment.
    pub owes_sync: bool,
    /// Until its first generation, when to give up on it. Its client may have gone long ago,
    /// and does not know the id under which it could leave.
    pub probation_ends_ms: Option<i64>,
    /// When it was last heard from, on the steady clock.
    pub heard_ms: i64,
}

impl Member {
    pub fn new(profile: Profile) -> Self {
        Self {
            profile,
            assignment: Bytes::new(),
            joining: None,
            syncing: None,
            owes_sync: false,
            probation_ends_ms: None,
            heard_ms: 0,
        }
    }

    pub fn restore(stored: StoredMember, protocol: StrBytes) -> Self {
        let profile = Profile {
            instance_id: stored.instance_id,
            client_id: stored.client_id,
            client_host: stored.client_host,
            session_timeout_ms: stored.session_timeout_ms,
            rebalance_timeout_ms: stored.rebalance_timeout_ms,
            protocols: vec![Protocol {
                name: protocol,
                metadata: stored.subscription,
            }],
        };
        Self {
            assignment: stored.assignment,
            ..Self::new(profile)
        }
    }

    /// A member cannot send heartbeats while its request is parked, so then it has no session
    /// to miss.
    pub fn deadline_ms(&self) -> Option<i64> {
        let is_parked = self.joining.is_some() || self.syncing.is_some();
        let session_ends_ms = self.heard_ms + i64::from(self.profile.session_timeout_ms);
        (self.probation_ends_ms).or((!is_parked).then_some(session_ends_ms))
    }

    pub fn refuse_parked(&mut self, error: ErrorCode) {
        if let Some(reply) = self.joining.take() {
            answer(reply, Err(error));
        }
        if let Some(reply) = self.syncing.take() {
            answer(reply, Err(error));
        }
    }
}

/// Of the protocols that every member offers, the one that most put first. A tie goes to
/// `incumbent`, and then by the first member's order. `None` if they have none in common.
pub(in crate::coordinator::group) fn vote<'a>(
    offers: impl Iterator<Item = &'a [Protocol]> + Clone,
    incumbent: Option<&StrBytes>,
) -> Option<&'a StrBytes> {
    #[derive(Default)]
    struct Tally {
        offers: usize,
        votes: usize,
    }

    let first = offers.clone().next()?;
    let names = first.iter().map(|protocol| &protocol.name);
    let mut tallies: HashMap<_, _> = names.clone().map(|n| (n, Tally::default())).collect();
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
        (votes, Some(name) == incumbent)
    })
}
