//! What the tasks of the control thread share, and the one that keeps Raft running under them.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use openraft::async_runtime::watch::WatchReceiver;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;
use tracing::{info, warn};

use super::clock_file::ClockFile;
use super::lock;
use super::member::Member;
use super::office::Office;
use super::peers::Peers;
use super::stall_timer::DiskState;
use super::types::RaftId;
use super::wire::Greeting;
use crate::clock::Clock;
use crate::config::BrokerConfig;
use crate::log_throttle::LogThrottle;
use crate::metadata::ClusterImage;
use crate::protocol::NodeId;
use crate::security::Listener;
use crate::storage::DataDir;

/// How long the journal rests after a failed write, before it is opened again.
const REOPEN_DELAY: Duration = Duration::from_millis(250);

pub struct Plane {
    pub id: RaftId,
    pub run: u64,
    pub config: Arc<BrokerConfig>,
    pub path: PathBuf,
    pub state_path: PathBuf,
    /// Where the other nodes reach this one. A lone broker's is empty.
    pub address: String,
    pub peers: Arc<Peers>,
    pub clock: Clock,
    pub clock_file: ClockFile,
    /// The running Raft, or why there is none.
    member: Mutex<Result<Member, String>>,
    /// Never goes back, even when Raft starts again.
    pub images: watch::Sender<Arc<ClusterImage>>,
    /// The last leader heard of, which may have died since.
    pub leader: watch::Sender<Option<RaftId>>,
    /// The last other node to lead, until this one takes over from it.
    pub predecessor: Mutex<Option<NodeId>>,
    /// Held from a decision until its records are applied or known to be lost.
    pub office: Arc<tokio::sync::Mutex<Office>>,
    /// Notified after each decision, which may have given the controller a deadline.
    pub decided: Notify,
    /// Whether the leader's last entries were refused for lack of room.
    pub is_starved: AtomicBool,
    pub is_leaving: AtomicBool,
    pub disk: watch::Sender<DiskState>,
    /// Whether this broker has itself fenced because its disk hangs.
    pub has_stepped_down: AtomicBool,
    refusals: LogThrottle,
}

impl Plane {
    pub fn new(
        config: Arc<BrokerConfig>,
        data_dir: &DataDir,
        address: String,
        security: Arc<Listener>,
    ) -> Self {
        let (node, directory) = (config.node_id, data_dir.id());
        let id = RaftId { node, directory };
        let (clock_file, checkpoint) = ClockFile::open(data_dir.path());
        Self {
            id,
            run: fastrand::u64(..),
            clock: Clock::resume(checkpoint),
            clock_file,
            path: data_dir.metadata_path(),
            state_path: data_dir.quorum_state_path(),
            address,
            peers: Arc::new(Peers::new(id, config.clone(), security)),
            member: Mutex::new(Err("it is starting".into())),
            images: watch::Sender::new(Arc::new(ClusterImage::empty(config.clone()))),
            leader: watch::Sender::new(None),
            predecessor: Mutex::default(),
            office: Arc::default(),
            decided: Notify::new(),
            is_starved: AtomicBool::new(false),
            is_leaving: AtomicBool::new(false),
            disk: watch::Sender::default(),
            has_stepped_down: AtomicBool::new(false),
            refusals: LogThrottle::new(),
            config,
        }
    }

    /// Refusals could be logged many times a second. All kinds share one pace.
    pub fn may_log_refusal(&self) -> bool {
        self.refusals.admit(Instant::now()).is_some()
    }

    pub fn member(&self) -> Result<Member, String> {
        lock(&self.member).clone()
    }

    pub fn leader(&self) -> Option<RaftId> {
        *self.leader.borrow()
    }

    pub fn image(&self) -> Arc<ClusterImage> {
        self.images.borrow().clone()
    }

    pub fn session_timeout(&self) -> Duration {
        Duration::from_millis(self.config.broker_session_timeout_ms.unsigned_abs())
    }

    /// How long a silent leader is waited for, at most.
    pub fn election_time(&self) -> Duration {
        Duration::from_millis(self.config.controller_quorum_fetch_timeout_ms)
    }

    pub fn greeting(&self, member: &Member) -> Greeting {
        let listed = self.config.controller_quorum_voters.iter();
        let mut listed: Vec<_> = listed.map(|voter| voter.id.0).collect();
        listed.sort_unstable();
        let located = |leader| Some((leader, self.peers.address_of(leader)?));
        Greeting {
            id: self.id,
            run: self.run,
            cluster: self.peers.cluster(),
            recovery: self.peers.recovery(),
            is_empty: member.store.is_empty(),
            listed,
            leader: self.leader().and_then(located),
            clock: Some(self.clock.reading()),
            is_disk_stalling: self.is_disk_stalling(),
        }
    }

    pub async fn start_member(&self) -> std::io::Result<Member> {
        let started = Member::start(self).await;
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

    /// Publishes what Raft learns. A failed write stops Raft, which then starts again from the file.
    pub async fn supervise(&self, mut member: Member) {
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
    async fn follow(&self, member: &Member) -> String {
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
            // The vote that was read from the file names a leader that may be long gone.
            let is_at_work =
                (metrics.last_applied).is_some_and(|last| *last.committed_leader_id() == term);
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
