//! [`QuorumState`], which the control thread's tasks share, and the task that restarts Raft after a
//! failed write.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use openraft::async_runtime::watch::WatchReceiver;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::clock_file::ClockFile;
use super::import::Import;
use super::lock::lock;
use super::member::LocalMember;
use super::peers::QuorumPeers;
use super::types::RaftId;
use super::wire::NodeStatus;
use crate::clock::Clock;
use crate::config::BrokerConfig;
use crate::log_throttle::LogThrottle;
use crate::metadata::{ClusterImage, ImageVersion};
use crate::protocol::NodeId;
use crate::security::Listener;
use crate::storage::DataDir;
use crate::storage::stall_timer::DiskState;

/// The first backoff before the journal is reopened after a failed write.
const REOPEN_DELAY: Duration = Duration::from_millis(250);

pub struct QuorumState {
    pub id: RaftId,
    /// See [`NodeStatus::process_id`].
    pub process_id: u64,
    pub config: Arc<BrokerConfig>,
    pub path: PathBuf,
    pub state_path: PathBuf,
    /// Where the other nodes reach this one. Empty without a controller listener.
    pub address: String,
    pub peers: Arc<QuorumPeers>,
    pub clock: Clock,
    pub clock_file: ClockFile,
    /// The running Raft, or why there is none.
    member: Mutex<Result<LocalMember, String>>,
    /// The version never decreases, even when Raft restarts.
    pub images: watch::Sender<Arc<ClusterImage>>,
    /// The last known leader, which may have died since.
    pub leader: watch::Sender<Option<RaftId>>,
    /// The last other node to lead, until this one takes over from it.
    pub predecessor: Mutex<Option<NodeId>>,
    /// Whether the leader's last entries were refused because the disk is full.
    pub is_out_of_space: AtomicBool,
    pub is_shutting_down: AtomicBool,
    pub disk: watch::Sender<DiskState>,
    /// Whether this broker is asking to be fenced because its disk hangs.
    pub is_self_fenced: AtomicBool,
    pub founding: Founding,
    refusals: LogThrottle,
}

/// What a node without metadata knows of the cluster that it may found.
pub struct Founding {
    pub started_at: Instant,
    /// Whether a node of some cluster has called this address. If so, this node founds none.
    pub has_predecessor: AtomicBool,
    /// What this process found of a take-over from Kafka.
    pub import: Option<Import>,
}

impl QuorumState {
    pub fn new(
        config: Arc<BrokerConfig>,
        data_dir: &DataDir,
        address: String,
        security: Arc<Listener>,
        import: Option<Import>,
    ) -> Self {
        let (node, directory) = (config.node_id, data_dir.id());
        let id = RaftId { node, directory };
        let (clock_file, checkpoint) = ClockFile::open(data_dir.path());
        Self {
            id,
            process_id: fastrand::u64(..),
            clock: Clock::resume(checkpoint),
            clock_file,
            path: data_dir.metadata_path(),
            state_path: data_dir.quorum_state_path(),
            address,
            peers: Arc::new(QuorumPeers::new(id, config.clone(), security)),
            member: Mutex::new(Err("it is starting".into())),
            images: watch::Sender::new(Arc::new(ClusterImage::empty(config.clone()))),
            leader: watch::Sender::new(None),
            predecessor: Mutex::default(),
            is_out_of_space: AtomicBool::new(false),
            is_shutting_down: AtomicBool::new(false),
            disk: watch::Sender::default(),
            is_self_fenced: AtomicBool::new(false),
            founding: Founding {
                started_at: Instant::now(),
                has_predecessor: AtomicBool::new(false),
                import,
            },
            refusals: LogThrottle::new(),
            config,
        }
    }

    /// Refusals can occur many times a second. All kinds share one log throttle.
    pub fn may_log_refusal(&self) -> bool {
        self.refusals.admit().is_some()
    }

    pub fn member(&self) -> Result<LocalMember, String> {
        lock(&self.member).clone()
    }

    pub fn leader(&self) -> Option<RaftId> {
        *self.leader.borrow()
    }

    pub fn image(&self) -> Arc<ClusterImage> {
        self.images.borrow().clone()
    }

    /// False if the image does not reach `version` in time.
    pub async fn catch_up(&self, version: ImageVersion, max_wait: Duration) -> bool {
        let mut images = self.images.subscribe();
        let caught_up = images.wait_for(|image| image.version() >= version);
        timeout(max_wait, caught_up).await.is_ok()
    }

    pub fn session_timeout(&self) -> Duration {
        Duration::from_millis(self.config.broker_session_timeout_ms.unsigned_abs())
    }

    /// How long a silent leader is waited for, at most.
    pub fn election_timeout(&self) -> Duration {
        Duration::from_millis(self.config.controller_quorum_fetch_timeout_ms)
    }

    /// The voters as this node knows them, each with its `HOST:PORT`.
    pub fn voters(&self) -> Vec<(RaftId, String)> {
        let Ok(member) = self.member() else {
            return Vec::new();
        };
        let located = |id| match id == self.id {
            true => Some((id, self.address.clone())),
            false => Some((id, self.peers.address_of(id)?)),
        };
        (member
            .metrics()
            .membership_config
            .voter_ids()
            .filter_map(located))
        .collect()
    }

    pub fn status(&self, member: &LocalMember) -> NodeStatus {
        let listed = self.config.controller_quorum_voters.iter();
        let mut listed: Vec<_> = listed.map(|voter| voter.id.0).collect();
        listed.sort_unstable();
        let located = |leader| Some((leader, self.peers.address_of(leader)?));
        let is_empty = member.store.is_empty();
        NodeStatus {
            id: self.id,
            process_id: self.process_id,
            cluster: self.peers.cluster(),
            recovery: self.peers.recovery(),
            is_empty,
            listed,
            leader: self.leader().and_then(located),
            clock: Some(self.clock.reading()),
            is_disk_stalling: self.is_disk_stalling(),
            reads_format_2: true,
            founder: (self.config.has_dynamic_quorum() && self.config.has_role("controller"))
                .then(|| (self.address.clone(), self.peers.bootstrap_servers())),
            import: (self.founding.import.as_ref().filter(|_| is_empty)).map(Import::status),
        }
    }

    pub async fn start_member(&self) -> std::io::Result<LocalMember> {
        let (path, state_path) = (self.path.clone(), self.state_path.clone());
        let started =
            LocalMember::start(self.id, &self.config, &self.peers, path, state_path).await;
        *lock(&self.member) = match &started {
            Ok(member) => Ok(member.clone()),
            Err(error) => Err(format!("{}: {error}", self.path.display())),
        };
        if let Ok(member) = &started {
            self.leader.send_replace(member.metrics().current_leader);
        }
        started
    }

    pub async fn stop_member(&self, reason: String) {
        let member = self.member();
        if let Ok(member) = member {
            member.stop().await;
        }
        *lock(&self.member) = Err(reason);
        self.leader.send_replace(None);
    }

    /// Publishes Raft's leader, members and images. A failed write stops Raft, which is then
    /// restarted from the journal.
    pub async fn supervise(&self, mut member: LocalMember) {
        loop {
            let reason = format!("{}: {}", self.path.display(), self.follow(&member).await);
            warn!("{reason}; it will be opened again");
            self.stop_member(reason).await;
            let mut delay = REOPEN_DELAY;
            member = loop {
                sleep(delay).await;
                match self.start_member().await {
                    Ok(member) => break member,
                    Err(_) => delay = (2 * delay).min(8 * REOPEN_DELAY),
                }
            };
        }
    }

    /// Returns why Raft stopped.
    async fn follow(&self, member: &LocalMember) -> String {
        let mut changes = member.raft.metrics();
        let (mut members, mut announced) = (None, None);
        loop {
            let metrics = changes.borrow_watched().clone();
            if let Err(error) = metrics.running_state {
                return error.to_string();
            }
            if members.as_ref() != Some(&metrics.membership_config) {
                let nodes = metrics.membership_config.nodes();
                let addresses = nodes.map(|(id, node)| (*id, node.addr.clone()));
                self.peers.set_addresses(addresses.collect());
                members = Some(metrics.membership_config);
            }
            if member.store.version() > self.images.borrow().version() {
                self.peers
                    .set_cluster(member.store.cluster_id(), member.store.recovery());
                self.images.send_replace(Arc::new(member.store.image()));
            }
            let (leader, term) = (metrics.current_leader, metrics.vote.leader_id);
            if let Some(other) = leader.filter(|leader| *leader != self.id) {
                *lock(&self.predecessor) = Some(other.node);
            }
            if self.leader() != leader {
                self.leader.send_replace(leader);
            }
            // The vote in the journal may name a leader that is long gone. So announce a leader
            // only once one of its entries is applied. No node led the term imported from Kafka.
            let is_at_work = term.node_id.node.0 >= 0
                && (metrics.last_applied).is_some_and(|last| *last.committed_leader_id() == term);
            if is_at_work && announced.replace(term) != Some(term) && !self.config.is_alone() {
                let node = term.node_id.node;
                info!("node {node} is the controller (term {})", term.term);
            }
            if changes.changed().await.is_err() {
                return "Raft has stopped".into();
            }
        }
    }
}
