//! Decides whether the broker is live (`/healthz`) and ready (`/readyz`).

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::runtime::{self, Mailbox, steady_ms};
use crate::server::node::Node;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// The same time after which a stalled shard stops the broker's heartbeats.
const STALL_TIMEOUT_MS: i64 = 30_000;
/// An isolated broker cannot learn that it was fenced, so it becomes unready after this many
/// session timeouts without the controller. That is longer than an election.
const MAX_MISSED_SESSIONS: i64 = 3;
const ANSWERED: i64 = i64::MAX;

/// The broker's state, as seen from the control thread. No method waits for a shard.
pub struct BrokerMonitor {
    pub(super) mailboxes: Vec<Mailbox>,
    /// For each shard, when its unanswered probe was sent, or `ANSWERED`.
    probed_ms: Vec<AtomicI64>,
    pub(super) node: OnceLock<Arc<Node>>,
    serving_since_ms: OnceLock<i64>,
    stopping: OnceLock<()>,
    /// On the wall clock.
    pub(super) started_ms: i64,
}

impl BrokerMonitor {
    pub fn new(mailboxes: Vec<Mailbox>) -> Arc<Self> {
        Arc::new(Self {
            probed_ms: mailboxes.iter().map(|_| AtomicI64::new(ANSWERED)).collect(),
            mailboxes,
            node: OnceLock::new(),
            serving_since_ms: OnceLock::new(),
            stopping: OnceLock::new(),
            started_ms: runtime::now_ms(),
        })
    }

    /// From now on the shards may be asked for samples.
    pub fn note_installed(&self, node: Arc<Node>) {
        let _ = self.node.set(node);
    }

    pub fn note_serving(&self) {
        let _ = self.serving_since_ms.set(steady_ms());
    }

    pub fn note_stopping(&self) {
        let _ = self.stopping.set(());
    }

    fn probe(self: &Arc<Self>, now_ms: i64) {
        for (index, mailbox) in self.mailboxes.iter().enumerate() {
            if self.probed_ms[index].fetch_min(now_ms, Relaxed) == ANSWERED {
                // Weak, because a stopped shard never drops the message.
                let monitor = Arc::downgrade(self);
                mailbox.post(move || {
                    if let Some(monitor) = monitor.upgrade() {
                        monitor.probed_ms[index].store(ANSWERED, Relaxed);
                    }
                });
            }
        }
    }

    pub(super) async fn keep_probing(self: Arc<Self>) {
        loop {
            self.probe(steady_ms());
            tokio::time::sleep(PROBE_INTERVAL).await;
        }
    }

    /// Liveness. An error is the reason why the broker needs a restart.
    pub(super) fn health(&self, now_ms: i64) -> Result<(), String> {
        for (index, probed_ms) in self.probed_ms.iter().enumerate() {
            let silent_ms = now_ms.saturating_sub(probed_ms.load(Relaxed));
            if silent_ms >= STALL_TIMEOUT_MS {
                let seconds = silent_ms / 1000;
                return Err(format!("shard {index} has not answered for {seconds} s"));
            }
        }
        Ok(())
    }

    /// An error is the reason why the broker should get no traffic.
    pub(super) fn readiness(&self, now_ms: i64) -> Result<(), String> {
        if self.stopping.get().is_some() {
            return Err("stopping".into());
        }
        let (Some(node), Some(silent_ms)) = (self.node.get(), self.silent_ms(now_ms)) else {
            return Err("starting".into());
        };
        self.health(now_ms)?;
        if node.control.is_stalled() {
            return Err("a shard or the disk makes no progress".into());
        }
        let image = node.control.images().borrow().clone();
        if !image.is_at_work(node.config.node_id) {
            return Err("fenced".into());
        }
        if silent_ms > MAX_MISSED_SESSIONS * node.config.broker_session_timeout_ms {
            let seconds = silent_ms / 1000;
            return Err(format!("no word from the controller for {seconds} s"));
        }
        Ok(())
    }

    /// How long ago the controller last confirmed this broker's metadata. `None` while it starts.
    pub(super) fn silent_ms(&self, now_ms: i64) -> Option<i64> {
        let (node, since_ms) = (self.node.get()?, *self.serving_since_ms.get()?);
        Some(match node.config.is_alone() {
            true => 0,
            false => (now_ms - since_ms.max(node.control.confirmed_ms())).max(0),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::{IoMode, ShardThread};

    #[test]
    fn a_shard_is_unhealthy_for_as_long_as_it_leaves_a_probe_unanswered() {
        let core = runtime::allowed_cores()[0];
        let shard = ShardThread::start("shard", core, IoMode::Auto).unwrap();
        let monitor = BrokerMonitor::new(vec![shard.mailbox().clone()]);
        let (release, held) = std::sync::mpsc::channel::<()>();
        shard.mailbox().post(move || _ = held.recv());
        monitor.probe(1000);
        monitor.probe(2000);
        assert_eq!(monitor.health(STALL_TIMEOUT_MS), Ok(()));
        let reason = "shard 0 has not answered for 30 s".to_owned();
        assert_eq!(monitor.health(1000 + STALL_TIMEOUT_MS), Err(reason));
        drop(release);
        shard.block_on(|| async {});
        assert_eq!(monitor.health(10 * STALL_TIMEOUT_MS), Ok(()));
    }
}
