//! The controller listener: accepts connections from other nodes, and answers their calls.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use openraft::raft::{AppendEntriesRequest, AppendError, TransferLeaderRequest, VoteRequest};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::channel::{self, Accepted, Channel, IDLE_TIMEOUT, within};
use super::decisions::QuorumController;
use super::format::JournalEvent;
use super::journal::{JournalFrame, RESERVE_BYTES};
use super::member::{LocalMember, VOTE_RESERVE_BYTES};
use super::recover::generation;
use super::relay::Relay;
use super::state::QuorumState;
use super::store::Snapshot;
use super::types::RaftTypes;
use super::wire::{self, QuorumCall, QuorumReply, QuorumRequest};
use crate::metadata::Outcome;

const MAX_HELLO_BYTES: usize = 1024;
const MAX_CONNECTIONS: usize = 4096;
/// Beyond this many unauthenticated connections the oldest is closed, so that they cannot lock a
/// node out.
const MAX_UNAUTHENTICATED: usize = 256;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// An upper bound on what the journal adds to an entry's body.
const FRAMING_BYTES: usize = 64;

pub async fn serve(controller: Arc<QuorumController>, relay: Arc<Relay>, listener: TcpListener) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut unauthenticated = VecDeque::<oneshot::Sender<()>>::new();
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        let (close, must_close) = oneshot::channel();
        unauthenticated.retain(|waiting| !waiting.is_closed());
        unauthenticated.push_front(close);
        unauthenticated.truncate(MAX_UNAUTHENTICATED);
        let (controller, relay) = (controller.clone(), relay.clone());
        tokio::spawn(async move {
            let (_slot, quorum) = (slot, &controller.quorum);
            let accepted = tokio::select! {
                biased;
                accepted = channel::accept(stream, &quorum.peers.security) => accepted,
                _ = must_close => return,
            };
            match accepted {
                // The connecting node logs a connection that ends.
                Ok(Accepted::Node(channel, ends_at)) => {
                    drop(serve_connection(&controller, channel, peer, ends_at).await)
                }
                Ok(Accepted::KafkaClient(channel, certificate)) => {
                    let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
                    _ = relay.pass_on(channel, peer, certificate).await;
                }
                Err(error)
                    if error.kind() == ErrorKind::InvalidData && quorum.may_log_refusal() =>
                {
                    let reason = channel::describe(&error);
                    warn!("refused the controller connection from {peer}: {reason}");
                }
                Err(_) => {}
            }
        });
    }
}

async fn serve_connection(
    controller: &Arc<QuorumController>,
    mut stream: Channel,
    peer: SocketAddr,
    token_ends_at: Option<Instant>,
) -> io::Result<()> {
    let quorum = &controller.quorum;
    // A lone broker only tells a node that it is one.
    let max_bytes = match quorum.config.is_alone() {
        true => MAX_HELLO_BYTES,
        false => wire::MAX_MESSAGE_BYTES,
    };
    loop {
        let read = wire::read_at_most(&mut stream, max_bytes);
        let read = within(Instant::now() + IDLE_TIMEOUT, read).await;
        let has_expired = token_ends_at.is_some_and(|end| end <= Instant::now());
        let goes_on = read.is_ok() && !has_expired;
        let reply = match read {
            Ok(_) if has_expired => Err("the connection's token has expired".into()),
            Ok((request, attached)) => answer(controller, request, attached).await,
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                if quorum.may_log_refusal() {
                    warn!("closing the controller connection from {peer}: {error}");
                }
                Err(error.to_string())
            }
            Err(error) => return Err(error),
        };
        let reply = wire::encode(&reply.unwrap_or_else(QuorumReply::Refused), &[])?;
        within(
            Instant::now() + IDLE_TIMEOUT,
            channel::write(&mut stream, &reply),
        )
        .await?;
        if !goes_on {
            return Ok(());
        }
    }
}

fn text(error: impl Display) -> String {
    error.to_string()
}

async fn answer(
    controller: &Arc<QuorumController>,
    request: QuorumRequest,
    attached: Vec<JournalFrame>,
) -> Result<QuorumReply, String> {
    let quorum = &controller.quorum;
    #[cfg(test)]
    quorum.peers.check_connected()?;
    if quorum.config.is_alone() {
        return Err("it is a lone broker; start it with controller.quorum.voters".into());
    }
    let (me, from, ours) = (quorum.id, request.from, quorum.peers.cluster());
    let theirs = &request.cluster;
    quorum
        .founding
        .has_predecessor
        .fetch_or(!theirs.is_empty(), Relaxed);
    let is_foreign = !ours.is_empty() && !theirs.is_empty() && ours != *theirs;
    if is_foreign && !matches!(request.call, QuorumCall::Hello) {
        let reason = format!(
            "node {} belongs to cluster {theirs}, and node {} to cluster {ours}",
            from.node, me.node
        );
        if quorum.may_log_refusal() {
            warn!("refused a message: {reason}");
        }
        return Err(reason);
    }
    let recovery = quorum.peers.recovery();
    if !ours.is_empty() && !theirs.is_empty() && !is_foreign && request.recovery != recovery {
        let known = generation(request.recovery.as_ref());
        if let Some(later) = recovery.filter(|ours| ours.generation > known) {
            return Ok(quorum.reject_excluded_node(&quorum.member()?, request, &later));
        } else if !matches!(request.call, QuorumCall::Hello) {
            return Err(format!("node {} is no part of that recovery", me.node));
        }
    }
    // Each write would block on the hung disk, and hold a thread and a connection meanwhile.
    let is_write = matches!(
        request.call,
        QuorumCall::Append { .. } | QuorumCall::Snapshot { .. }
    );
    if is_write && quorum.is_self_fenced.load(Relaxed) {
        return Err("its disk hangs".into());
    }
    // A node that has taken over an address must not answer for its predecessor's votes and
    // entries.
    if request.to != Some(me) && !matches!(request.call, QuorumCall::Hello) {
        return Err(format!("the node at this address is now {me}"));
    }
    let note_call = || {
        if !is_foreign && from != me {
            controller.note_call();
        }
    };
    note_call();
    let member = quorum.member()?;
    let raft = &member.raft;
    Ok(match request.call {
        QuorumCall::Hello => QuorumReply::Hello(quorum.status(&member)),
        QuorumCall::Join {
            address,
            process_id,
        } => quorum.add_learner(from, address, process_id).await?,
        QuorumCall::CanLead => {
            if quorum.is_shutting_down.load(Relaxed) {
                return Err("it is stopping".into());
            }
            if quorum.is_disk_stalling() {
                return Err("its disk is stalling".into());
            }
            let room = member.store.reserve(0, RESERVE_BYTES).await;
            room.map(|_| QuorumReply::Done).map_err(text)?
        }
        QuorumCall::Submit {
            command,
            timeout_ms,
        } => {
            let max_wait = Duration::from_millis(timeout_ms).min(IDLE_TIMEOUT);
            let decided = controller.decide(&command, Instant::now() + max_wait).await;
            // A node sends no further heartbeat while one waits here, which is no sign of a blocked link.
            note_call();
            match decided {
                Ok((outcome, version)) => QuorumReply::Decided {
                    outcome,
                    version: version.0,
                },
                Err(error) => QuorumReply::Failed(error),
            }
        }
        QuorumCall::Describe => QuorumReply::Described(quorum.description()?),
        QuorumCall::ChangeVoter(change) => QuorumReply::Decided {
            outcome: (controller.change_voter(change).await?)
                .map_or_else(Outcome::Refused, |()| Outcome::Done),
            version: quorum.image().version().0,
        },
        QuorumCall::Append {
            vote,
            previous,
            committed,
        } => {
            let entry = |frame| match JournalEvent::from_frame(frame).map_err(text)? {
                JournalEvent::Entry(entry) => Ok(entry),
                _ => Err(text("an append holds something other than entries")),
            };
            let request = AppendEntriesRequest::<RaftTypes> {
                vote: vote.into(),
                prev_log_id: previous.map(Into::into),
                entries: attached.iter().map(entry).collect::<Result<_, _>>()?,
                leader_commit: committed.map(Into::into),
            };
            let first = request
                .prev_log_id
                .map_or(0, |id| id.index().saturating_add(1));
            let mut indexes = request.entries.iter().zip(first..=u64::MAX);
            if indexes.any(|(entry, index)| entry.log_id.index() != index) {
                return Err(text("an append has a gap"));
            }
            reserve_space(quorum, &member, &attached, VOTE_RESERVE_BYTES).await?;
            match raft.append_entries(request).await.map_err(text)? {
                Ok(last) => QuorumReply::AppendedUpTo(last.as_ref().map(Into::into)),
                Err(AppendError::Conflict { .. }) => QuorumReply::Conflict,
                Err(AppendError::HigherVote(vote)) => QuorumReply::Vote((&vote).into()),
            }
        }
        QuorumCall::Snapshot { vote } => {
            // A snapshot needs a new file, which does not fit on a disk that cannot hold the whole
            // reserve.
            reserve_space(quorum, &member, &attached, RESERVE_BYTES).await?;
            let decode = move || attached.first().map(JournalEvent::from_frame);
            let decoded = tokio::task::spawn_blocking(decode).await.map_err(text)?;
            let Some(JournalEvent::Snapshot(meta, snapshot)) = decoded.transpose().map_err(text)?
            else {
                return Err(text("the snapshot is missing"));
            };
            let installed = raft.install_full_snapshot(vote.into(), Snapshot { meta, snapshot });
            QuorumReply::Vote((&installed.await.map_err(text)?.vote).into())
        }
        QuorumCall::Vote {
            vote,
            last,
            is_pre_vote,
            transfer_from,
        } => {
            let request = VoteRequest {
                vote: vote.into(),
                last_log_id: last.map(Into::into),
                leadership_transfer_from: transfer_from.map(Into::into),
            };
            let response = match is_pre_vote {
                true => raft.pre_vote(request).await,
                false => raft.vote(request).await,
            };
            let response = response.map_err(text)?;
            QuorumReply::Voted {
                vote: (&response.vote).into(),
                last: response.last_log_id.as_ref().map(Into::into),
                granted: response.vote_granted,
            }
        }
        QuorumCall::Transfer { vote, to, last } => {
            let request = TransferLeaderRequest::new(vote.into(), to, last.map(Into::into));
            let response = raft.handle_transfer_leader(request).await.map_err(text)?;
            response.map(|()| QuorumReply::Done).map_err(text)?
        }
    })
}

/// Refuses frames that do not fit on the disk, since openraft does not survive a failed write. The
/// leader keeps resending them, while this node continues to vote and to answer heartbeats.
async fn reserve_space(
    quorum: &QuorumState,
    member: &LocalMember,
    frames: &[JournalFrame],
    spare_bytes: u64,
) -> Result<(), String> {
    if frames.is_empty() {
        return Ok(());
    }
    let sizes = frames.iter().map(|frame| frame.body.len() + FRAMING_BYTES);
    let bytes = sizes.sum::<usize>() as u64;
    let room = member.store.reserve(bytes, spare_bytes).await;
    let path = quorum.path.display();
    match (quorum.is_out_of_space.swap(room.is_err(), Relaxed), &room) {
        (false, Err(error)) => warn!(
            "{path} cannot grow: {error}. This broker stops its heartbeats until there is room"
        ),
        (true, Ok(_)) => info!("{path} has room again"),
        _ => {}
    }
    room.map(drop).map_err(text)
}
