//! What a replica does when its log will not open, or is gone.
//!
//! It has the controller take it out of the ISR before it leads or fetches again. It then fills its
//! holes from its peers. Failing that, its log is set aside and fetched anew once another replica
//! leads. It never reports an empty log in the place of one that it has lost, so without a whole copy
//! the partition has no leader until an operator accepts the loss.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::{error, info, warn};

use super::Partition;
use super::damage::{FIRST_RETRY, LAST_RETRY};
use crate::broker::shard::Shard;
use crate::broker::time::stamp_ms;
use crate::broker::watch::Event;
use crate::broker::{folders, maintenance};
use crate::metadata::ReplicaFailure;
use crate::protocol::{LeaderEpoch, NodeId, Offset};
use crate::runtime::{self, RingDisk};
use crate::storage::mend::{MendError, MendPlan, has_no_hole};
use crate::storage::repair::{Repair, RepairInput};
use crate::storage::{DamageMap, Log, LogError};

/// The pause before a step that has failed is tried again.
const RETRY: Duration = Duration::from_secs(1);
/// The pause after a report that did not get through.
const RESEND: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Loss {
    /// At most what was not synced. The log may still be the best there is.
    Tail,
    /// Parts that may yet be mended, so a recovery is to wait for it.
    Holes,
    Whole,
}

impl Partition {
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

    fn has_trusted_peer(&self) -> bool {
        let state = self.assignment();
        let is_trusted_peer = |&node: &NodeId| node != self.node && state.in_isr_or_elr(node);
        state.replicas.iter().any(is_trusted_peer)
    }

    /// Whether every other replica is still being added, and has never caught up. Such a one must not
    /// take over from a damaged log, which could be mended.
    pub(super) fn is_only_copy(&self) -> bool {
        let state = self.assignment();
        let is_copy = |node| !state.adding.contains(&node) || state.in_isr_or_elr(node);
        (state.replicas.iter()).all(|&node| node == self.node || !is_copy(node))
    }

    /// Whether the controller counts on this replica for the committed records.
    pub(super) fn is_trusted(&self) -> bool {
        self.assignment().in_isr_or_elr(self.node)
    }

    pub(super) fn failure(&self, loss: Loss) -> ReplicaFailure {
        ReplicaFailure {
            partition: self.id,
            partition_epoch: self.assignment().partition_epoch,
            is_lost: loss == Loss::Whole || loss == Loss::Holes && !self.has_trusted_peer(),
        }
    }

    /// Returns once the controller knows that this log is not whole and its answer has been taken
    /// on. False if that would be of no use, or the partition is stopped first.
    pub(super) async fn confess(&self, shard: &Shard, loss: Loss) -> bool {
        let told = async {
            let version = loop {
                let is_useful = match loss {
                    Loss::Tail => self.is_replicated(),
                    // A controller of format 1 would elect a replica that is being added.
                    _ => !(self.is_replicated() && self.is_only_copy()),
                };
                if !is_useful {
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

    /// After [`Self::confess`], whose result is `is_known`. Returns when the log is worth opening
    /// again, or the partition is stopped.
    pub(super) async fn recover_log(&self, shard: &Rc<Shard>, loss: Loss, mut is_known: bool) {
        // A controller of format 1 leaves an only replica in office, whatever it has.
        is_known &= !self.leads();
        let survey = match self.is_only_copy() {
            true => None,
            false => self.survey(shard).await,
        };
        self.faults.set_survey(survey.clone());
        let mendable = survey.as_deref().filter(|_| loss == Loss::Holes);
        let mut mending = mendable.and_then(MendPlan::of);
        let is_mended = match &mut mending {
            Some(mending) => self.mend_closed_log(shard, mending).await,
            None => false,
        };
        if !is_mended {
            self.replace_log(shard, mending, is_known).await;
        }
        self.faults.set_survey(None);
    }

    async fn survey(&self, shard: &Shard) -> Option<Rc<DamageMap<RingDisk>>> {
        let survey = async {
            let _turn = shard.mends.acquire(1).await;
            let (checkpoint, epoch) = (self.checkpoint.get(), self.leader_epoch());
            let survey = DamageMap::scan(RingDisk, self.folder(shard), checkpoint, epoch).await;
            if let Some(error) = survey.as_ref().err().filter(|it| !it.is_not_found()) {
                warn!("cannot mend {self}: {error}");
            }
            survey.ok()
        };
        let stopped = async {
            self.stopped().await;
            None
        };
        survey.or(stopped).await.map(Rc::new)
    }

    /// Tries until it has worked, or a whole peer has shown that it will not.
    async fn mend_closed_log(&self, shard: &Shard, mending: &mut MendPlan<'_, RingDisk>) -> bool {
        let mut pause = FIRST_RETRY;
        while !self.is_stopped() && !self.leads() {
            let turn = shard.mends.acquire(1).await;
            match mending
                .mend(&mut self.peers(shard), self.config().segment_bytes)
                .await
            {
                // Opening the log again would only fail again.
                Ok(()) if self.was_just_mended.replace(true) => return false,
                Ok(()) => {
                    Event::Mended.count();
                    return true;
                }
                Err(MendError::Unavailable) => {}
                Err(obstacle) => {
                    warn!("cannot mend {self}: {obstacle}");
                    return false;
                }
            }
            drop(turn);
            let changed = self.changed.notified().or(self.stopped());
            changed.or(runtime::sleep(pause)).await;
            pause = (pause * 2).min(LAST_RETRY);
        }
        false
    }

    /// Waits until a whole replica leads and this one is not counted on, and then makes room for that
    /// one's records. If this one is elected in spite of what the controller knows, which only an
    /// unclean election can do, it goes on with what it has.
    async fn replace_log(
        &self,
        shard: &Rc<Shard>,
        mending: Option<MendPlan<'_, RingDisk>>,
        mut is_known: bool,
    ) {
        let survey = self.faults.survey();
        let mut at_stake = survey.map_or(Offset(0)..Offset(0), |it| it.good_offsets());
        while !self.is_stopped() {
            let result = if is_known && self.leads() {
                self.accept_loss(shard).await
            } else if !self.is_trusted() && self.has_whole_peer() {
                match mending.as_ref().filter(|it| it.lacks_only_its_tail()) {
                    Some(mending) if !self.was_just_mended.replace(true) => {
                        info!("{self} gives up its damaged end, and fetches that again");
                        mending.cut_tail().await.map_err(|error| error.to_string())
                    }
                    _ if self.leader_has(shard, &mut at_stake).await => {
                        self.start_afresh(shard).await
                    }
                    _ => {
                        self.stopped().or(runtime::sleep(RETRY)).await;
                        continue;
                    }
                }
            } else if self.is_trusted() && self.has_trusted_peer() {
                match is_known {
                    // One attempt only: a later one could undo an election.
                    true => drop(shard.liaison.report_failure(self.failure(Loss::Whole))),
                    false => is_known = self.confess(shard, Loss::Whole).await,
                }
                let is_released = self.changed.wait_until(|| !self.is_trusted());
                (is_released.or(self.stopped()).or(runtime::sleep(RETRY))).await;
                continue;
            } else {
                self.changed.notified().or(self.stopped()).await;
                continue;
            };
            match result {
                Ok(()) => return,
                Err(error) => warn!("cannot replace the log of {self}: {error}"),
            }
            self.stopped().or(runtime::sleep(RETRY)).await;
        }
    }

    /// Being in sync does not show that the leader is undamaged, and this log may have the only good
    /// copy of a batch. Asking for that batch makes the leader find its hole, and mend it from here.
    async fn leader_has(&self, shard: &Shard, offsets: &mut Range<Offset>) -> bool {
        let has_all = has_no_hole(&mut self.peers(shard)[0], offsets).await;
        has_all && !self.is_trusted() && self.has_whole_peer()
    }

    async fn start_afresh(&self, shard: &Rc<Shard>) -> Result<(), String> {
        // The folder goes first: without its checkpoints a damaged log could pass for a torn one.
        let moved = folders::set_aside_damaged(&shard.node.data_dir, &self.topic, self.id.index);
        moved.await.map_err(|error| error.to_string())?;
        shard.forget_syncs(self.id).await;
        self.high_watermark.set(Offset(0));
        let old = self.checkpoint.take();
        if old.recovery_point.max(old.log_start) > Offset(0)
            && let Err(error) = shard.write_checkpoints().await
        {
            self.checkpoint.set(old);
            return Err(error.to_string());
        }
        Ok(())
    }

    /// Before the first write in a role, after a repair has given up the end of the log.
    pub(super) async fn resolve_lost_tail(&self, log: &Log<RingDisk>, epoch: Option<LeaderEpoch>) {
        match log.resolve_lost_tail(epoch, stamp_ms()).await {
            Ok(()) => _ = self.step(|replica| replica.handle_truncated(log)),
            Err(error) => error!("cannot go on above the offsets that {self} has lost: {error}"),
        }
    }

    /// What `hayase repair` does.
    async fn accept_loss(&self, shard: &Rc<Shard>) -> Result<(), String> {
        let known = RepairInput {
            topic: self.id.topic,
            is_compacted: self.config().cleanup_policy.compact,
            leader_epoch: self.leader_epoch(),
            checkpoint: self.checkpoint.get(),
            assigned_end: self.high_watermark(),
            least_next_offset: Offset(0),
            commits_in_doubt: false,
        };
        let repair = async {
            let repair = Repair::plan(RingDisk, self.folder(shard), known).await?;
            repair.execute(stamp_ms()).await?;
            Ok::<_, LogError>(repair)
        };
        let repair = repair.await.map_err(|error| error.to_string())?;
        for lost in repair.findings().into_iter().map(|it| it.lost) {
            if !lost.is_empty() {
                let (first, last) = (lost.start, lost.end + -1);
                error!("by an unclean election, {self} has lost offsets {first} to {last}");
            }
        }
        for transaction in repair.transactions_in_doubt() {
            error!("in {self}, {transaction}");
        }
        Ok(())
    }
}
