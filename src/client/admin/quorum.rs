//! The metadata quorum and its voters. None of it is public.

use kafka_protocol::messages::add_raft_voter_request::Listener;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::describe_quorum_response::ReplicaState;
use kafka_protocol::messages::{
    AddRaftVoterRequest, DescribeQuorumRequest, RemoveRaftVoterRequest,
};
use uuid::Uuid;

use super::{Admin, AdminTarget, Effect, check_change, only};
use crate::client::Error;
use crate::client::engine::wire::text;

/// Longer than the pause between the heartbeats that voters answer.
const SILENT_VOTER_MS: i64 = 1000;

/// The metadata quorum, as its leader sees it.
pub(crate) struct QuorumInfo {
    pub leader: i32,
    pub term: i32,
    pub voters: Vec<i32>,
    /// The voters that the leader has not heard from lately.
    pub silent: Vec<i32>,
    /// The voters and the observers, ordered by id.
    pub members: Vec<QuorumMember>,
}

pub(crate) struct QuorumMember {
    pub id: i32,
    /// Nil if it is not known.
    pub directory: Uuid,
    pub is_voter: bool,
    /// The committed metadata records that it lacks.
    pub lag: Option<i64>,
}

impl Admin {
    /// `None`, without retries, if the broker can reach no controller.
    pub(crate) fn quorum(&mut self) -> Result<Option<QuorumInfo>, Error> {
        let topic = TopicData::default()
            .with_topic_name(text("__cluster_metadata"))
            .with_partitions(vec![PartitionData::default()]);
        let request = DescribeQuorumRequest::default().with_topics(vec![topic]);
        self.call(AdminTarget::Any, Effect::Idempotent, &request, |reply| {
            let state = Error::check(reply.error_code, None)
                .and_then(|()| only(only(reply.topics)?.partitions))
                .and_then(|state| Error::check(state.error_code, None).map(|()| state));
            let state = match state {
                Err(error) if error.is_transient() => return Ok(None),
                state => state?,
            };
            let id = |voter: &ReplicaState| *voter.replica_id;
            let mut voters: Vec<_> = state.current_voters.iter().map(id).collect();
            voters.sort_unstable();
            voters.dedup();
            let latest_ms = state
                .current_voters
                .iter()
                .map(|it| it.last_fetch_timestamp)
                .max();
            let is_silent =
                |it: &&ReplicaState| Some(it.last_fetch_timestamp + SILENT_VOTER_MS) < latest_ms;
            let silent = state
                .current_voters
                .iter()
                .filter(is_silent)
                .map(id)
                .collect();
            let member = |it: &ReplicaState, is_voter| QuorumMember {
                id: *it.replica_id,
                directory: it.replica_directory_id,
                is_voter,
                lag: (it.log_end_offset >= 0)
                    .then(|| (state.high_watermark - it.log_end_offset).max(0)),
            };
            let mut members =
                Vec::from_iter(state.current_voters.iter().map(|it| member(it, true)));
            members.extend(state.observers.iter().map(|it| member(it, false)));
            members.sort_by_key(|it| it.id);
            Ok((*state.leader_id >= 0).then_some(QuorumInfo {
                leader: *state.leader_id,
                term: state.leader_epoch,
                voters,
                silent,
                members,
            }))
        })
    }

    /// `listener` is the name, the host and the port of the new voter's controller listener.
    pub(crate) fn add_voter(
        &mut self,
        member: &QuorumMember,
        listener: Option<&(String, String, u16)>,
    ) -> Result<(), Error> {
        let listener = listener.map(|(name, host, port)| {
            Listener::default()
                .with_name(text(name))
                .with_host(text(host))
                .with_port(*port)
        });
        let request = AddRaftVoterRequest::default()
            .with_cluster_id(self.cluster()?.id.as_deref().map(text))
            .with_timeout_ms(self.timeout_ms())
            .with_voter_id(member.id)
            .with_voter_directory_id(member.directory)
            .with_listeners(Vec::from_iter(listener));
        self.call(AdminTarget::Any, Effect::NotIdempotent, &request, |reply| {
            check_change(reply.error_code, reply.error_message.as_deref())
        })
    }

    pub(crate) fn remove_voter(&mut self, member: &QuorumMember) -> Result<(), Error> {
        let request = RemoveRaftVoterRequest::default()
            .with_cluster_id(self.cluster()?.id.as_deref().map(text))
            .with_voter_id(member.id)
            .with_voter_directory_id(member.directory);
        self.call(AdminTarget::Any, Effect::NotIdempotent, &request, |reply| {
            check_change(reply.error_code, reply.error_message.as_deref())
        })
    }
}
