//! One run of openraft as the only voter of its group.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, Raft, RaftNetworkFactory, RaftNetworkV2, SnapshotPolicy};

use super::control::ControlError;
use super::format::entry_bytes;
use super::store::{Snapshot, Store};
use super::types::{Change, RaftId, Types, Vote};
use crate::metadata::{ClusterImage, Record};

/// A start replays at most about this many entries, or bytes of them, on top of a snapshot.
const ENTRIES_PER_SNAPSHOT: u64 = 512;
const BYTES_PER_SNAPSHOT: u64 = 4 << 20;

pub fn raft_config() -> openraft::Config {
    openraft::Config {
        // A lone voter has no one to hear from or to reassure, so it needs no timer.
        enable_tick: false,
        // A leader that resumed its old term could give a new entry the id of one that it had
        // replicated but not yet flushed, and would decide on metadata that it has not replayed.
        enable_leader_restore: Some(false),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(ENTRIES_PER_SNAPSHOT),
        max_in_snapshot_log_to_keep: 0,
        ..openraft::Config::default()
    }
}

pub struct Voter {
    raft: Raft<Types, Store>,
    store: Store,
    bytes_since_snapshot: u64,
}

impl Voter {
    /// Returns once this voter leads and has applied its whole log.
    pub async fn start(path: &Path, id: RaftId, empty: ClusterImage) -> io::Result<Self> {
        let store = Store::open(path, empty).map_err(io::Error::other)?;
        let config = Arc::new(raft_config());
        let raft = Raft::new(id, config, NoPeers, store.clone(), store.clone()).await;
        let voter = Self {
            raft: raft.map_err(io::Error::other)?,
            store,
            bytes_since_snapshot: 0,
        };
        match voter.lead(id).await {
            Ok(()) => Ok(voter),
            Err(error) => {
                voter.stop().await;
                Err(io::Error::other(error))
            }
        }
    }

    async fn lead(&self, id: RaftId) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let members = self.raft.with_raft_state(|state| {
            state
                .membership_state
                .effective()
                .nodes()
                .map(|(id, _)| *id)
                .collect::<Vec<_>>()
        });
        match members.await?[..] {
            [] => {
                self.raft
                    .initialize(BTreeMap::from([(id, BasicNode::new(""))]))
                    .await?
            }
            [only] if only == id => self.raft.trigger().elect(false).await?,
            [_] => return Err("it belongs to another data directory".into()),
            _ => return Err("it belongs to a cluster, which this release cannot join".into()),
        }
        // A new leader's first entry commits all that came before it.
        let has_replayed = |metrics: &openraft::RaftMetrics<Types>| {
            let leader = metrics
                .last_applied
                .map(|applied| *applied.committed_leader_id());
            metrics.running_state.is_err()
                || (metrics.state.is_leader() && leader == Some(metrics.vote.leader_id))
        };
        self.raft
            .wait(None)
            .metrics(has_replayed, "replay")
            .await?
            .running_state?;
        Ok(())
    }

    pub fn image(&self) -> ClusterImage {
        self.store.image()
    }

    /// Commits and applies `records`, provided that this leaves `spare_bytes` of the journal's
    /// reserve. The room is secured first, because openraft does not survive a failed write.
    pub async fn commit(
        &mut self,
        records: Vec<Record>,
        spare_bytes: u64,
    ) -> Result<(), ControlError> {
        let change = Change(records.into());
        let bytes = entry_bytes(&change);
        let room = self.store.make_room(bytes, spare_bytes).await;
        let used = room.map_err(|error| ControlError::NotWritten(error.to_string()))?;
        let written = self.raft.client_write(change).await;
        written.map_err(|error| ControlError::Unknown(error.to_string()))?;

        // Waiting for half of the file to be new keeps the cost of snapshots in step with the writes.
        self.bytes_since_snapshot += bytes;
        if self.bytes_since_snapshot > BYTES_PER_SNAPSHOT.max(used / 2) {
            self.bytes_since_snapshot = 0;
            // If Raft has just stopped, the next commit finds out.
            let _ = self.raft.trigger().snapshot().await;
        }
        Ok(())
    }

    /// Returns once this run can no longer write to the journal.
    pub async fn stop(self) {
        if let Err(error) = self.raft.shutdown().await {
            tracing::error!("the metadata quorum did not stop cleanly: {error}");
        }
        self.store.close().await;
    }
}

/// The network of a group of one. [`Voter::start`] refuses any other group.
struct NoPeers;

/// No value of this type exists.
enum Peer {}

impl RaftNetworkFactory<Types> for NoPeers {
    type Network = Peer;

    async fn new_client(&mut self, target: RaftId, _: &BasicNode) -> Peer {
        unreachable!("a lone voter never calls {target}")
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = Change;

    async fn append_entries(
        &mut self,
        _: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        match *self {}
    }

    async fn vote(
        &mut self,
        _: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        match *self {}
    }

    async fn full_snapshot(
        &mut self,
        _: Vote,
        _: Snapshot,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        match *self {}
    }
}
