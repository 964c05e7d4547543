//! One running instance of openraft on this node's journal.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::watch::WatchReceiver;
use openraft::errors::ClientWriteError;
use openraft::impls::ProgressResponder;
use openraft::{BasicNode, Instant, Raft, RaftMetrics, SnapshotPolicy};

use super::error::ControlError;
use super::format::entry_bytes;
use super::network::RaftClientFactory;
use super::peers::QuorumPeers;
use super::store::RaftStore;
use super::types::{MetadataBatch, RaftId, RaftTypes, Term};
use crate::config::BrokerConfig;
use crate::metadata::{ClusterImage, ImageVersion, Record};

/// A start replays at most about this many entries, or bytes of them, on top of a snapshot.
const ENTRIES_PER_SNAPSHOT: u64 = 512;
const BYTES_PER_SNAPSHOT: u64 = 4 << 20;
/// The part of the journal's reserve that entries leave unused in a cluster. It holds about a
/// hundred votes.
pub const VOTE_RESERVE_BYTES: u64 = 12 << 10;

pub type Metrics = RaftMetrics<RaftTypes>;

pub fn raft_config(config: &BrokerConfig) -> openraft::Config {
    // A follower waits for the leader's lease, which is the longest election timeout, and then for
    // an election timeout of its own.
    let silence_ms = config.controller_quorum_fetch_timeout_ms;
    openraft::Config {
        election_timeout_min: silence_ms * 5 / 14,
        election_timeout_max: silence_ms / 2,
        heartbeat_interval: silence_ms / 7,
        // A node that was partitioned or paused must not depose a leader that the others still
        // hear.
        enable_pre_vote: Some(true),
        // A lone voter sends no heartbeats and needs no election timeout.
        enable_tick: !config.is_alone(),
        enable_elect: !config.is_alone(),
        // A former leader would raise the term as it starts, without a pre-vote, and so depose its
        // successor.
        enable_leader_restore: Some(false),
        // A follower that was restored from a copy of its whole directory must catch up again.
        allow_log_reversion: Some(true),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(ENTRIES_PER_SNAPSHOT),
        // A follower that is only a moment behind should not need the snapshot.
        max_in_snapshot_log_to_keep: 32,
        ..openraft::Config::default()
    }
}

/// This node's member of the Raft group. Clones share the instance.
#[derive(Clone)]
pub struct LocalMember {
    pub raft: Raft<RaftTypes, RaftStore>,
    pub store: RaftStore,
}

impl LocalMember {
    /// If this node is the only voter, returns once it leads and has applied its whole log.
    pub async fn start(
        id: RaftId,
        config: &Arc<BrokerConfig>,
        peers: &Arc<QuorumPeers>,
        journal_path: PathBuf,
        state_path: PathBuf,
    ) -> io::Result<Self> {
        let empty = ClusterImage::empty(config.clone());
        let store =
            tokio::task::spawn_blocking(move || RaftStore::open(&journal_path, empty)).await?;
        let store = store.map_err(io::Error::other)?;
        store.keep_state_file(state_path);
        peers.set_cluster(store.cluster_id(), store.recovery());
        let (settings, network) = (
            Arc::new(raft_config(config)),
            RaftClientFactory(peers.clone()),
        );
        let raft = Raft::new(id, settings, network, store.clone(), store.clone()).await;
        let member = Self {
            raft: raft.map_err(io::Error::other)?,
            store,
        };
        match member.lead_if_only_voter(id, config.is_alone()).await {
            Ok(()) => Ok(member),
            Err(error) => {
                member.stop().await;
                Err(io::Error::other(error))
            }
        }
    }

    async fn lead_if_only_voter(
        &self,
        id: RaftId,
        is_alone: bool,
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let members = self.raft.with_raft_state(|state| {
            let members = state.membership_state.effective();
            let voters = members.voter_ids().collect::<Vec<_>>();
            (voters, members.nodes().count())
        });
        let (voters, members) = members.await?;
        match voters[..] {
            _ if is_alone && members > 1 => {
                return Err(
                    "it belongs to a cluster; start with its controller.quorum.voters or bootstrap servers".into(),
                );
            }
            [] if is_alone => {
                let only_voter = BTreeMap::from([(id, BasicNode::new(""))]);
                self.raft.initialize(only_voter).await?;
            }
            [only] if only == id => self.raft.trigger().elect(false).await?,
            _ if is_alone => return Err("it belongs to another data directory".into()),
            _ => return Ok(()),
        }
        let has_replayed = |metrics: &Metrics| {
            metrics.running_state.is_err() || self.leader_lease_by(metrics).is_some()
        };
        let replayed = self.raft.wait(None).metrics(has_replayed, "replay").await?;
        Ok(replayed.running_state?)
    }

    pub fn metrics(&self) -> Metrics {
        self.raft.metrics().borrow_watched().clone()
    }

    /// The term in which this node may act as the controller: it leads, has applied all entries of
    /// earlier leaders, and has heard from a majority so recently that no other node can have been
    /// elected.
    pub fn leader_lease(&self) -> Option<Term> {
        self.leader_lease_by(&self.metrics())
    }

    fn leader_lease_by(&self, metrics: &Metrics) -> Option<Term> {
        let term = metrics.vote.leader_id;
        let lease = Duration::from_millis(self.raft.config().election_timeout_max);
        let has_majority = (metrics.membership_config.voter_ids()).all(|voter| voter == metrics.id)
            || (metrics.last_quorum_acked).is_some_and(|at| at.into_inner().elapsed() < lease);
        // A new leader's first entry commits all that came before it.
        let has_replayed =
            (metrics.last_applied).is_some_and(|last| *last.committed_leader_id() == term);
        let leads = metrics.running_state.is_ok() && metrics.state.is_leader();
        (leads && has_majority && has_replayed).then_some(term)
    }

    /// Commits and applies `records`, if the term is still `term` and `spare_bytes` of the
    /// journal's reserve remain. The space is allocated first, because openraft does not survive a
    /// failed write. Without a majority, this waits until the entry is committed or lost.
    pub async fn commit(
        &self,
        term: Term,
        records: Vec<Record>,
        spare_bytes: u64,
    ) -> Result<ImageVersion, ControlError> {
        let change = MetadataBatch(records.into());
        let room = self.store.reserve(entry_bytes(&change), spare_bytes).await;
        let used = room.map_err(|error| ControlError::NotWritten(error.to_string()))?;
        let (responder, written) = ProgressResponder::complete_only();
        let write = self.raft.write(change).with_leader(term);
        let sent = write.responder(responder).await;
        sent.map_err(|error| ControlError::NoController(error.to_string()))?;
        let unknown = |reason: &str| Err(ControlError::Unknown(reason.into()));
        match written.await {
            Ok(Ok(written)) => {
                self.snapshot_if_due(used).await;
                Ok(ImageVersion(written.log_id.index() + 1))
            }
            Ok(Err(ClientWriteError::ForwardToLeader(_))) => Err(ControlError::NoController(
                "the controller is changing".into(),
            )),
            Ok(Err(_)) => unknown("the controller changed meanwhile"),
            Err(_) => unknown("writing the metadata failed"),
        }
    }

    /// Waiting until half of the file is new keeps the cost of snapshots proportional to the
    /// writes.
    async fn snapshot_if_due(&self, used_bytes: u64) {
        let base_bytes = self.store.snapshot_bytes();
        if used_bytes > base_bytes + BYTES_PER_SNAPSHOT.max(base_bytes) {
            // If Raft has just stopped, the next commit finds out.
            let _ = self.raft.trigger().snapshot().await;
        }
    }

    /// Returns once this instance can no longer write to the journal.
    pub async fn stop(&self) {
        if let Err(error) = self.raft.try_shutdown().await {
            tracing::error!("the metadata quorum did not stop cleanly: {error}");
        }
        self.store.close().await;
    }
}
