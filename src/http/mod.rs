//! What `--http` serves: the broker's health, and its metrics.
//!
//! | Module | Runs on | Job |
//! |---|---|---|
//! | `sample`, `lag` | Each shard | What it hands over for a scrape |
//! | `endpoints`, `scrape` | The control thread | Connections, and asking the shards |
//! | `page`, `encoder`, `process` | A blocking thread | The text of `/metrics` |

#[cfg(feature = "unstable-internals")]
mod drill;
mod encoder;
mod endpoints;
mod lag;
mod page;
mod process;
mod sample;
mod scrape;

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use self::endpoints::serve;
use crate::runtime::{self, Mailbox, steady_ms};
use crate::server::shard::Node;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// As long as the heartbeats put up with a shard that makes no progress.
const STALL_LIMIT_MS: i64 = 30_000;
/// A broker that is cut off cannot hear that it was fenced. This many sessions outlast an election.
const SILENT_SESSIONS: i64 = 3;
const ANSWERED: i64 = i64::MAX;

/// The broker as the control thread sees it. Nothing here waits for a shard.
pub struct Watch {
    mailboxes: Vec<Mailbox>,
    /// By shard, when the probe that it has not answered was sent.
    probed_ms: Vec<AtomicI64>,
    node: OnceLock<Arc<Node>>,
    serving_since_ms: OnceLock<i64>,
    stopping: OnceLock<()>,
    /// On the wall clock.
    started_ms: i64,
}

impl Watch {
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
                // A shard that has stopped keeps the message, and the message must not keep us.
                let watch = Arc::downgrade(self);
                mailbox.post(move || {
                    if let Some(watch) = watch.upgrade() {
                        watch.probed_ms[index].store(ANSWERED, Relaxed);
                    }
                });
            }
        }
    }

    async fn keep_probing(self: Arc<Self>) {
        loop {
            self.probe(steady_ms());
            tokio::time::sleep(PROBE_INTERVAL).await;
        }
    }

    /// An error says why only a restart will help.
    fn health(&self, now_ms: i64) -> Result<(), String> {
        for (index, probed_ms) in self.probed_ms.iter().enumerate() {
            let silent_ms = now_ms.saturating_sub(probed_ms.load(Relaxed));
            if silent_ms >= STALL_LIMIT_MS {
                let seconds = silent_ms / 1000;
                return Err(format!("shard {index} has not answered for {seconds} s"));
            }
        }
        Ok(())
    }

    /// An error says why clients should go elsewhere.
    fn readiness(&self, now_ms: i64) -> Result<(), String> {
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
        if !image.is_active(node.config.node_id) {
            return Err("fenced".into());
        }
        if silent_ms > SILENT_SESSIONS * node.config.broker_session_timeout_ms {
            let seconds = silent_ms / 1000;
            return Err(format!("no word from the controller for {seconds} s"));
        }
        Ok(())
    }

    /// How long ago the controller last confirmed this broker's metadata. `None` while it starts.
    fn silent_ms(&self, now_ms: i64) -> Option<i64> {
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
        let shard = ShardThread::start("shard".into(), core, IoMode::Auto).unwrap();
        let watch = Watch::new(vec![shard.mailbox().clone()]);
        let (release, held) = std::sync::mpsc::channel::<()>();
        shard.mailbox().post(move || _ = held.recv());
        watch.probe(1000);
        watch.probe(2000);
        assert_eq!(watch.health(STALL_LIMIT_MS), Ok(()));
        let complaint = "shard 0 has not answered for 30 s".to_owned();
        assert_eq!(watch.health(1000 + STALL_LIMIT_MS), Err(complaint));
        drop(release);
        shard.block_on(|| async {});
        assert_eq!(watch.health(10 * STALL_LIMIT_MS), Ok(()));
    }
}
