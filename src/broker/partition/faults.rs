//! What a replica does when its log may lack records that it has acknowledged.
//!
//! It has the controller take it out of the ISR before it leads or fetches again. A damaged log is set
//! aside, and fetched anew, only once another replica leads, or an unclean election has chosen it.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::{error, warn};

use super::Partition;
use crate::broker::shard::Shard;
use crate::broker::{folders, maintenance};
use crate::metadata::ReplicaFailure;
use crate::protocol::{NodeId, Offset};
use crate::runtime;
use crate::storage::{Checkpoint, LogError};

/// The pause before a replica that the controller had to keep asks again.
const RETRY: Duration = Duration::from_secs(1);
/// The pause after a report that did not get through.
const RESEND: Duration = Duration::from_millis(100);
/// A fetch that waits or is cut short also asks for the same offset a few times.
const HARMLESS_ASKS: u32 = 7;

/// For each follower, the offset that it last asked for, and how often in a row.
#[derive(Default)]
pub(super) struct Asks(RefCell<Vec<(NodeId, Offset, u32)>>);

impl Asks {
    fn count(&self, follower: NodeId, offset: Offset) -> u32 {
        let mut asks = self.0.borrow_mut();
        let Some(last) = asks.iter_mut().find(|last| last.0 == follower) else {
            asks.push((follower, offset, 1));
            return 1;
        };
        let before = if last.1 == offset { last.2 } else { 0 };
        *last = (follower, offset, before.wrapping_add(1));
        last.2
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Loss {
    /// At most what was not synced. The log may still be the best there is.
    Tail,
    /// Anything, by damage. What is left may still be the best there is.
    Whole,
    Folder,
}

impl Partition {
    /// Call after an error from the log, so that a log that has failed is recovered at once.
    pub fn notice_failure(&self) {
        self.work.notify();
    }

    /// Call when an open log turns out to be damaged. It is served for as long as no other is whole.
    pub fn notice_damage(&self) {
        let shard = Shard::current();
        if let (false, Some(partition)) = (self.is_damaged.replace(true), shard.partition(self.id))
        {
            runtime::spawn(async move { partition.make_way(&shard).await });
        }
        self.work.notify();
    }

    /// Call when a follower asks for a batch that the log has. The leader sends it unchecked, so one
    /// that is asked for again and again is checked now, ever more rarely.
    pub(super) fn notice_ask(&self, follower: NodeId, offset: Offset) {
        let count = self.asks.count(follower, offset);
        if count <= HARMLESS_ASKS || !count.is_power_of_two() || self.is_damaged.get() {
            return;
        }
        if let (Ok(log), Some(partition)) = (self.log(), Shard::current().partition(self.id)) {
            runtime::spawn(async move {
                if let Err(error @ LogError::Damaged(_)) = log.verify_batch(offset).await {
                    error!("node {follower} cannot copy {partition}: {error}");
                    partition.notice_damage();
                }
            });
        }
    }

    async fn make_way(&self, shard: &Shard) {
        while self.is_damaged.get() && !self.is_stopped() {
            if self.is_trusted() && self.has_whole_peer() {
                self.confess(shard, Loss::Whole).await;
                runtime::sleep(RETRY).await;
            } else {
                self.changed.notified().await;
            }
        }
    }

    /// Call when the log's start has moved.
    pub fn free_deleted_records(&self, shard: &Shard) {
        if let Some(partition) = shard.partition(self.id) {
            runtime::spawn_background(async move { maintenance::retain(&partition).await });
        }
    }

    /// Whether another replica is known to have every committed record, and to be running.
    pub(super) fn has_whole_peer(&self) -> bool {
        self.assignment().isr.iter().any(|&node| node != self.node)
    }

    pub(super) fn must_give_up_log(&self) -> bool {
        self.is_damaged.get() && !self.is_trusted() && self.has_whole_peer()
    }

    /// Whether every other replica is still being added, and has never caught up. Such a one must not
    /// take over from a damaged log, which could be mended.
    pub(super) fn is_only_copy(&self) -> bool {
        let state = self.assignment();
        let is_copy = |node| !state.adding.contains(&node) || state.has_standing(node);
        (state.replicas.iter()).all(|&node| node == self.node || !is_copy(node))
    }

    /// Whether the controller counts on this replica for the committed records.
    fn is_trusted(&self) -> bool {
        self.assignment().has_standing(self.node)
    }

    pub(super) fn failure(&self, loss: Loss) -> ReplicaFailure {
        ReplicaFailure {
            partition: self.id,
            partition_epoch: self.assignment().partition_epoch,
            is_lost: loss != Loss::Tail,
        }
    }

    /// Returns once the controller knows that this log is not whole and its answer has been taken
    /// on. False if there is no other copy, or the partition is stopped first.
    pub(super) async fn confess(&self, shard: &Shard, loss: Loss) -> bool {
        let told = async {
            let version = loop {
                if !self.is_replicated() || loss == Loss::Whole && self.is_only_copy() {
                    return false;
                }
                match shard.liaison.report_failure(self.failure(loss)).await {
                    Some(version) => break version,
                    None => runtime::sleep(RESEND).await,
                }
            };
            let is_known = || shard.image().version() >= version;
            shard.view_changed.wait_until(is_known).await;
            true
        };
        let stopped = async {
            self.stopped().await;
            false
        };
        told.or(stopped).await
    }

    /// After [`Self::confess`], whose result is `is_known`: waits until a whole replica leads and this
    /// one is not counted on, and then moves the folder out of the way. So it does if it is elected
    /// in spite of what the controller knows, which only an unclean election can do. Returns early if
    /// the partition is stopped.
    pub(super) async fn set_damaged_log_aside(&self, shard: &Rc<Shard>, mut is_known: bool) {
        while !self.is_stopped() {
            let can_act = || {
                // An only replica is elected whatever it has.
                is_known &= !self.is_only_copy();
                self.has_whole_peer() || self.is_trusted() && !self.is_only_copy()
            };
            self.changed.wait_until(can_act).or(self.stopped()).await;
            if self.is_stopped() {
                break;
            } else if !self.is_trusted() || is_known && self.leads() {
                if self.start_afresh(shard).await {
                    return;
                }
            } else if is_known {
                // A recovery waits for this replica. One attempt only: a later one could undo an election.
                drop(shard.liaison.report_failure(self.failure(Loss::Whole)));
            } else {
                is_known = self.confess(shard, Loss::Whole).await;
            }
            self.stopped().or(runtime::sleep(RETRY)).await;
        }
    }

    async fn start_afresh(&self, shard: &Rc<Shard>) -> bool {
        // The folder goes first: without its checkpoints a damaged log could pass for a torn one.
        let moved = folders::set_aside_damaged(&shard.node.data_dir, &self.topic, self.id.index);
        if let Err(error) = moved.await {
            warn!("cannot set the folder {self} aside: {error}");
            return false;
        }
        self.checkpoint.set(Checkpoint::default());
        self.high_watermark.set(Offset(0));
        if let Err(error) = shard.write_checkpoints().await {
            warn!("cannot start {self} afresh: {error}");
            return false;
        }
        self.is_damaged.set(false);
        true
    }
}
