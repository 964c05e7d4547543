//! openraft's calls, in the form of our own messages.

use std::sync::Arc;
use std::time::Duration;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};

use super::format::Event;
use super::journal::Frame;
use super::peers::{CallError, Peers, unexpected};
use super::store::Snapshot;
use super::types::{Change, RaftId, Types, Vote};
use super::wire::{Call, Reply};

/// Entries and votes wait for the peer's fsync.
const PATIENCE: Duration = Duration::from_secs(2);
/// The heartbeat after a lost one must still be answered within the lease, of 3.5 intervals.
const BEAT_INTERVALS: u32 = 2;
/// The slowest link that a large message is given time for.
const BYTES_PER_SECOND: usize = 1 << 20;

pub struct Network(pub Arc<Peers>);

pub struct Link {
    peers: Arc<Peers>,
    to: RaftId,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, to: RaftId, _: &BasicNode) -> Link {
        let peers = self.0.clone();
        Link { peers, to }
    }
}

fn unreachable(error: CallError) -> Unreachable<Types> {
    Unreachable::new(&error)
}

impl Link {
    async fn call(&self, call: Call, attached: &[Frame]) -> Result<Reply, Unreachable<Types>> {
        let bytes: usize = attached.iter().map(|frame| frame.body.len()).sum();
        let patience = PATIENCE + Duration::from_secs((bytes / BYTES_PER_SECOND) as u64);
        let reply = self.peers.call(self.to, call, attached, patience).await;
        reply.map_err(unreachable)
    }

    /// openraft sends no heartbeat while one is out, so a dead connection must not hold it for long.
    async fn beat(&self, call: Call, interval: Duration) -> Result<Reply, Unreachable<Types>> {
        let late = || unreachable(CallError::Unanswered("a heartbeat is overdue".into()));
        let reply = tokio::time::timeout(BEAT_INTERVALS * interval, self.call(call, &[])).await;
        reply.map_err(|_| late())?
    }

    async fn ask_for_vote(
        &self,
        request: VoteRequest<Types>,
        is_trial: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let call = Call::Vote {
            vote: (&request.vote).into(),
            last: request.last_log_id.as_ref().map(Into::into),
            is_trial,
            transfer_from: request.leadership_transfer_from.as_ref().map(Into::into),
        };
        match self.call(call, &[]).await? {
            Reply::Voted {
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

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Change;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let call = Call::Append {
            vote: (&request.vote).into(),
            previous: request.prev_log_id.as_ref().map(Into::into),
            committed: request.leader_commit.as_ref().map(Into::into),
        };
        let last = (request.entries.last().map(|entry| entry.log_id)).or(request.prev_log_id);
        let events = request.entries.into_iter().map(Event::Entry);
        let entries: Vec<_> = events.map(|event| event.to_frame()).collect();
        let reply = match entries[..] {
            [] => self.beat(call, option.hard_ttl()).await?,
            _ => self.call(call, &entries).await?,
        };
        Ok(match (reply, request.prev_log_id) {
            (Reply::AppendedUpTo(id), _) if id.map(Into::into) == last => Ok(last),
            (Reply::Conflict, Some(log_id)) => Err(AppendError::Conflict { log_id, hint: None }),
            (Reply::Vote(vote), _) => Err(AppendError::HigherVote(vote.into())),
            (other, _) => return Err(unreachable(unexpected(&other)).into()),
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(request, false).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(request, true).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        Snapshot { meta, snapshot }: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let send = async {
            let encode = move || Event::Snapshot(meta, snapshot).to_frame();
            let frame = tokio::task::spawn_blocking(encode).await;
            let frame = frame.map_err(|error| Unreachable::new(&error))?;
            let vote = (&vote).into();
            match self.call(Call::Snapshot { vote }, &[frame]).await? {
                Reply::Vote(vote) => Ok(SnapshotResponse::new(vote.into())),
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
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let call = Call::Transfer {
            vote: request.from_leader().into(),
            to: *request.to_node_id(),
            last: request.last_log_id().map(Into::into),
        };
        self.call(call, &[]).await?;
        Ok(Ok(()))
    }
}
