//! openraft's network traits, implemented with our own messages.

use std::sync::Arc;
use std::time::Duration;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};

use super::format::JournalEvent;
use super::journal::JournalFrame;
use super::peers::{CallError, QuorumPeers, unexpected};
use super::store::Snapshot;
use super::types::{MetadataBatch, RaftId, RaftTypes, Vote};
use super::wire::{QuorumCall, QuorumReply};

/// Entries and votes wait for the peer's fsync.
const RPC_TIMEOUT: Duration = Duration::from_secs(2);
/// A heartbeat's timeout. The heartbeat after a lost one must still be answered within the leader
/// lease of 3.5 intervals.
const HEARTBEAT_TIMEOUT_INTERVALS: u32 = 2;
/// A large message's timeout allows for this throughput.
const BYTES_PER_SECOND: usize = 1 << 20;

pub struct RaftClientFactory(pub Arc<QuorumPeers>);

pub struct RaftClient {
    peers: Arc<QuorumPeers>,
    to: RaftId,
}

impl RaftNetworkFactory<RaftTypes> for RaftClientFactory {
    type Network = RaftClient;

    async fn new_client(&mut self, to: RaftId, _: &BasicNode) -> RaftClient {
        let peers = self.0.clone();
        RaftClient { peers, to }
    }
}

fn unreachable(error: CallError) -> Unreachable<RaftTypes> {
    Unreachable::new(&error)
}

impl RaftClient {
    async fn call(
        &self,
        call: QuorumCall,
        attached: &[JournalFrame],
    ) -> Result<QuorumReply, Unreachable<RaftTypes>> {
        let bytes: usize = attached.iter().map(|frame| frame.body.len()).sum();
        let max_wait = RPC_TIMEOUT + Duration::from_secs((bytes / BYTES_PER_SECOND) as u64);
        let reply = self.peers.call(self.to, call, attached, max_wait).await;
        reply.map_err(unreachable)
    }

    /// openraft sends no heartbeat while one is outstanding, so a dead connection must time out
    /// soon.
    async fn heartbeat(
        &self,
        call: QuorumCall,
        interval: Duration,
    ) -> Result<QuorumReply, Unreachable<RaftTypes>> {
        let late = || unreachable(CallError::Unanswered("a heartbeat is overdue".into()));
        let reply =
            tokio::time::timeout(HEARTBEAT_TIMEOUT_INTERVALS * interval, self.call(call, &[]))
                .await;
        reply.map_err(|_| late())?
    }

    async fn ask_for_vote(
        &self,
        request: VoteRequest<RaftTypes>,
        is_pre_vote: bool,
    ) -> Result<VoteResponse<RaftTypes>, RPCError<RaftTypes>> {
        let call = QuorumCall::Vote {
            vote: (&request.vote).into(),
            last: request.last_log_id.as_ref().map(Into::into),
            is_pre_vote,
            transfer_from: request.leadership_transfer_from.as_ref().map(Into::into),
        };
        match self.call(call, &[]).await? {
            QuorumReply::Voted {
                vote,
                last,
                granted,
            } => Ok(VoteResponse::new(
                Vote::from(vote),
                last.map(Into::into),
                granted,
            )),
            other => Err(unreachable(unexpected(&other)).into()),
        }
    }
}

impl RaftNetworkV2<RaftTypes> for RaftClient {
    type SnapshotData = MetadataBatch;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<RaftTypes>,
        option: RPCOption,
    ) -> Result<AppendResult<RaftTypes>, RPCError<RaftTypes>> {
        let call = QuorumCall::Append {
            vote: (&request.vote).into(),
            previous: request.prev_log_id.as_ref().map(Into::into),
            committed: request.leader_commit.as_ref().map(Into::into),
        };
        let last = (request.entries.last().map(|entry| entry.log_id)).or(request.prev_log_id);
        let events = request.entries.into_iter().map(JournalEvent::Entry);
        let entries: Vec<_> = events.map(|event| event.to_frame()).collect();
        let reply = match entries[..] {
            [] => self.heartbeat(call, option.hard_ttl()).await?,
            _ => self.call(call, &entries).await?,
        };
        Ok(match (reply, request.prev_log_id) {
            (QuorumReply::AppendedUpTo(id), _) if id.map(Into::into) == last => Ok(last),
            (QuorumReply::Conflict, Some(log_id)) => {
                Err(AppendError::Conflict { log_id, hint: None })
            }
            (QuorumReply::Vote(vote), _) => Err(AppendError::HigherVote(vote.into())),
            (other, _) => return Err(unreachable(unexpected(&other)).into()),
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<RaftTypes>,
        _: RPCOption,
    ) -> Result<VoteResponse<RaftTypes>, RPCError<RaftTypes>> {
        self.ask_for_vote(request, false).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<RaftTypes>,
        _: RPCOption,
    ) -> Result<VoteResponse<RaftTypes>, RPCError<RaftTypes>> {
        self.ask_for_vote(request, true).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        Snapshot { meta, snapshot }: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<RaftTypes>, StreamingError<RaftTypes>> {
        let send = async {
            let encode = move || JournalEvent::Snapshot(meta, snapshot).to_frame();
            let frame = tokio::task::spawn_blocking(encode).await;
            let frame = frame.map_err(|error| Unreachable::new(&error))?;
            let vote = (&vote).into();
            match self.call(QuorumCall::Snapshot { vote }, &[frame]).await? {
                QuorumReply::Vote(vote) => Ok(SnapshotResponse::new(vote.into())),
                other => Err(unreachable(unexpected(&other))),
            }
        };
        tokio::select! {
            sent = send => Ok(sent?),
            closed = cancel => Err(closed.into()),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<RaftTypes>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<RaftTypes>, RPCError<RaftTypes>> {
        let call = QuorumCall::Transfer {
            vote: request.from_leader().into(),
            to: *request.to_node_id(),
            last: request.last_log_id().map(Into::into),
        };
        self.call(call, &[]).await?;
        Ok(Ok(()))
    }
}
