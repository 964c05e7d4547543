//! Accepts the other nodes, and answers their calls.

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

use super::channel::{self, Channel};
use super::format::Event;
use super::journal::{Frame, RESERVE_BYTES};
use super::member::{Member, VOTE_RESERVE_BYTES};
use super::peers::{IDLE_LIMIT, within};
use super::plane::Plane;
use super::recover::generation;
use super::store::Snapshot;
use super::types::Types;
use super::wire::{self, Call, Reply, Request};

const MAX_CONNECTIONS: usize = 4096;
/// Of the peers that are not admitted yet, the oldest makes way, so they cannot keep a node out.
const MAX_STRANGERS: usize = 256;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// At least what the journal adds to an entry's body.
const FRAMING_BYTES: usize = 64;

pub async fn serve(plane: Arc<Plane>, listener: TcpListener) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut strangers = VecDeque::<oneshot::Sender<()>>::new();
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        let (stranger, turned_out) = oneshot::channel();
        strangers.retain(|waiting| !waiting.is_closed());
        strangers.push_front(stranger);
        strangers.truncate(MAX_STRANGERS);
        let plane = plane.clone();
        tokio::spawn(async move {
            let _slot = slot;
            let admitted = tokio::select! {
                biased;
                admitted = channel::admit(stream, &plane.peers.security) => admitted,
                _ = turned_out => return,
            };
            match admitted {
                // The caller is the one to report a connection that ends.
                Ok(channel) => drop(converse(&plane, channel, peer).await),
                Err(error) if error.kind() == ErrorKind::InvalidData && plane.may_log_refusal() => {
                    let reason = channel::describe(&error);
                    warn!("refused the controller connection from {peer}: {reason}");
                }
                Err(_) => {}
            }
        });
    }
}

async fn converse(plane: &Arc<Plane>, mut stream: Channel, peer: SocketAddr) -> io::Result<()> {
    loop {
        let read = within(Instant::now() + IDLE_LIMIT, wire::read(&mut stream)).await;
        let is_understood = read.is_ok();
        let reply = match read {
            Ok((request, attached)) => answer(plane, request, attached).await,
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                if plane.may_log_refusal() {
                    warn!("closing the controller connection from {peer}: {error}");
                }
                Err(error.to_string())
            }
            Err(error) => return Err(error),
        };
        let reply = wire::encode(&reply.unwrap_or_else(Reply::Refused), &[])?;
        within(
            Instant::now() + IDLE_LIMIT,
            channel::write(&mut stream, &reply),
        )
        .await?;
        if !is_understood {
            return Ok(());
        }
    }
}

fn text(error: impl Display) -> String {
    error.to_string()
}

async fn answer(
    plane: &Arc<Plane>,
    request: Request,
    attached: Vec<Frame>,
) -> Result<Reply, String> {
    #[cfg(test)]
    plane.peers.check_connected()?;
    let (me, from, ours) = (plane.id, request.from, plane.peers.cluster());
    let theirs = &request.cluster;
    let is_foreign = !ours.is_empty() && !theirs.is_empty() && ours != *theirs;
    if is_foreign && !matches!(request.call, Call::Hello) {
        let reason = format!(
            "node {} belongs to cluster {theirs}, and node {} to cluster {ours}",
            from.node, me.node
        );
        if plane.may_log_refusal() {
            warn!("refused a message: {reason}");
        }
        return Err(reason);
    }
    let recovery = plane.peers.recovery();
    if !ours.is_empty() && !theirs.is_empty() && !is_foreign && request.recovery != recovery {
        let known = generation(request.recovery.as_ref());
        if let Some(later) = recovery.filter(|ours| ours.generation > known) {
            return Ok(plane.turn_away(&plane.member()?, request, &later));
        } else if !matches!(request.call, Call::Hello) {
            return Err(format!("node {} is no part of that recovery", me.node));
        }
    }
    // Each would wait for the disk, and hold a thread and a connection meanwhile.
    let is_write = matches!(request.call, Call::Append { .. } | Call::Snapshot { .. });
    if is_write && plane.has_stepped_down.load(Relaxed) {
        return Err("its disk hangs".into());
    }
    // Whoever took over an address must not answer for the votes and entries of the one before.
    if request.to != Some(me) && !matches!(request.call, Call::Hello) {
        return Err(format!("the node at this address is now {me}"));
    }
    let member = plane.member()?;
    let raft = &member.raft;
    Ok(match request.call {
        Call::Hello => Reply::Hello(plane.greeting(&member)),
        Call::Join { address, run } => plane.admit(from, address, run).await?,
        Call::CanLead => {
            if plane.is_leaving.load(Relaxed) {
                return Err("it is stopping".into());
            }
            if plane.is_disk_stalling() {
                return Err("its disk is stalling".into());
            }
            let room = member.store.make_room(0, RESERVE_BYTES).await;
            room.map(|_| Reply::Done).map_err(text)?
        }
        Call::Submit {
            command,
            patience_ms,
        } => {
            let patience = Duration::from_millis(patience_ms).min(IDLE_LIMIT);
            match plane.decide(&command, Instant::now() + patience).await {
                Ok((outcome, version)) => Reply::Decided {
                    outcome,
                    version: version.0,
                },
                Err(error) => Reply::Failed(error),
            }
        }
        Call::Describe => Reply::Described(plane.description()?),
        Call::Append {
            vote,
            previous,
            committed,
        } => {
            let entry = |frame| match Event::from_frame(frame).map_err(text)? {
                Event::Entry(entry) => Ok(entry),
                _ => Err(text("an append holds something other than entries")),
            };
            let request = AppendEntriesRequest::<Types> {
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
            secure_room(plane, &member, &attached, VOTE_RESERVE_BYTES).await?;
            match raft.append_entries(request).await.map_err(text)? {
                Ok(last) => Reply::AppendedUpTo(last.as_ref().map(Into::into)),
                Err(AppendError::Conflict { .. }) => Reply::Conflict,
                Err(AppendError::HigherVote(vote)) => Reply::Vote((&vote).into()),
            }
        }
        Call::Snapshot { vote } => {
            // A snapshot needs a new file, for which a disk without the whole reserve has no room.
            secure_room(plane, &member, &attached, RESERVE_BYTES).await?;
            let decode = move || attached.first().map(Event::from_frame);
            let decoded = tokio::task::spawn_blocking(decode).await.map_err(text)?;
            let Some(Event::Snapshot(meta, snapshot)) = decoded.transpose().map_err(text)? else {
                return Err(text("the snapshot is missing"));
            };
            let installed = raft.install_full_snapshot(vote.into(), Snapshot { meta, snapshot });
            Reply::Vote((&installed.await.map_err(text)?.vote).into())
        }
        Call::Vote {
            vote,
            last,
            is_trial,
            transfer_from,
        } => {
            let request = VoteRequest {
                vote: vote.into(),
                last_log_id: last.map(Into::into),
                leadership_transfer_from: transfer_from.map(Into::into),
            };
            let response = match is_trial {
                true => raft.pre_vote(request).await,
                false => raft.vote(request).await,
            };
            let response = response.map_err(text)?;
            Reply::Voted {
                vote: (&response.vote).into(),
                last: response.last_log_id.as_ref().map(Into::into),
                granted: response.vote_granted,
            }
        }
        Call::Transfer { vote, to, last } => {
            let request = TransferLeaderRequest::new(vote.into(), to, last.map(Into::into));
            let response = raft.handle_transfer_leader(request).await.map_err(text)?;
            response.map(|()| Reply::Done).map_err(text)?
        }
    })
}

/// Refuses what the disk has no room for, since openraft does not survive a failed write. The leader
/// offers it again and again, while this node goes on voting and answering heartbeats.
async fn secure_room(
    plane: &Plane,
    member: &Member,
    frames: &[Frame],
    spare_bytes: u64,
) -> Result<(), String> {
    if frames.is_empty() {
        return Ok(());
    }
    let sizes = frames.iter().map(|frame| frame.body.len() + FRAMING_BYTES);
    let bytes = sizes.sum::<usize>() as u64;
    let room = member.store.make_room(bytes, spare_bytes).await;
    let path = plane.path.display();
    match (plane.is_starved.swap(room.is_err(), Relaxed), &room) {
        (false, Err(error)) => warn!(
            "{path} cannot grow: {error}. This broker stops its heartbeats until there is room"
        ),
        (true, Ok(_)) => info!("{path} has room again"),
        _ => {}
    }
    room.map(drop).map_err(text)
}
