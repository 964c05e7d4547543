//! The second phase of a rebalance: the leader's assignment is stored, and then handed out.

use bytes::Bytes;
use foldhash::HashMap;
use kafka_protocol::messages::{SyncGroupRequest, SyncGroupResponse};

use super::{ClassicGroup, ClassicState, Proposal};
use crate::coordinator::group::activity::Reason;
use crate::coordinator::{Now, ReplySender, answer, own_bytes};
use crate::protocol::ErrorCode;

/// Whether the protocol that the member names, if it names one, is that of `response`.
pub(in crate::coordinator::group) fn protocol_matches(
    request: &SyncGroupRequest,
    response: &SyncGroupResponse,
) -> bool {
    [
        (&request.protocol_type, &response.protocol_type),
        (&request.protocol_name, &response.protocol_name),
    ]
    .iter()
    .all(|(claimed, actual)| claimed.is_none() || claimed == actual)
}

impl ClassicGroup {
    pub fn sync(
        &mut self,
        request: &SyncGroupRequest,
        reply: ReplySender<SyncGroupResponse>,
        now: Now<'_>,
    ) {
        let (state, response) = (self.state, self.sync_response());
        let instance_id = request.group_instance_id.as_ref();
        let member = self.current_member(&request.member_id, instance_id, request.generation_id);
        match (member, state) {
            (Err(error), _) => answer(reply, Err(error)),
            // A member that joined while this was a consumer group may have been told another protocol.
            (_, ClassicState::Empty | ClassicState::Preparing { .. }) => {
                answer(reply, Err(ErrorCode::RebalanceInProgress));
            }
            _ if !protocol_matches(request, &response) => {
                answer(reply, Err(ErrorCode::InconsistentGroupProtocol))
            }
            (Ok(member), ClassicState::Stable) => {
                member.is_sync_pending = false;
                member.last_heartbeat_ms = now.monotonic_ms;
                let assignment = member.assignment.clone();
                answer(reply, Ok(response.with_assignment(assignment)));
            }
            (Ok(member), ClassicState::Completing) => {
                member.is_sync_pending = false;
                member.fail_parked_requests(ErrorCode::RebalanceInProgress);
                member.syncing = Some(reply);
                if self.is_leader(&request.member_id) {
                    self.propose_assignment(request);
                }
            }
        }
    }

    /// A member that the leader omitted gets an empty assignment.
    fn propose_assignment(&mut self, request: &SyncGroupRequest) {
        let given: HashMap<_, _> = (request.assignments.iter())
            .map(|share| (&share.member_id, &share.assignment[..]))
            .collect();
        let members = self.members.iter().map(|(id, member)| {
            let share = own_bytes(given.get(id).copied().unwrap_or_default());
            member.profile.stored(id, self.protocol.as_ref(), share)
        });
        let record = self.stored_with(members.collect());
        let shares = record.members.iter().map(|m| m.assignment.clone());
        self.proposal = Some(Proposal::Assignment(shares.collect()));
        self.to_store = Some(record);
    }

    pub(super) fn finish_sync(
        &mut self,
        shares: Vec<Bytes>,
        stored: Result<(), ErrorCode>,
        now: Now<'_>,
    ) {
        if let Err(error) = stored {
            self.fail_parked_syncs(error, now);
            let reason = Reason::other(format!("its assignment could not be stored: {error}"));
            return self.rebalance(reason, now);
        }
        let response = self.sync_response();
        for (member, share) in self.members.values_mut().zip(shares) {
            member.assignment = share.clone();
            if let Some(reply) = member.syncing.take() {
                member.last_heartbeat_ms = now.monotonic_ms;
                answer(reply, Ok(response.clone().with_assignment(share)));
            }
        }
        let took_ms = now.monotonic_ms - self.rebalance_began_ms;
        (self.activity).stable(self.generation, self.members.len(), took_ms);
        self.enter(ClassicState::Stable, now);
    }

    pub(super) fn fail_parked_syncs(&mut self, error: ErrorCode, now: Now<'_>) {
        for member in self.members.values_mut() {
            if let Some(reply) = member.syncing.take() {
                member.last_heartbeat_ms = now.monotonic_ms;
                answer(reply, Err(error));
            }
        }
    }

    fn sync_response(&self) -> SyncGroupResponse {
        SyncGroupResponse::default()
            .with_protocol_type(Some(self.protocol_type.clone()))
            .with_protocol_name(self.protocol.clone())
    }
}
