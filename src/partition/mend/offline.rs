//! Recovers a replica whose log does not open, or is missing.
//!
//! The replica has left the ISR by now, and first tries to fill its holes from its peers. Failing
//! that, it sets its folder aside once an in-sync replica leads, and fetches the log anew. It never
//! reports an empty log in place of a lost one, so without a whole copy the partition has no leader
//! until an operator accepts the loss.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::{error, info, warn};

use super::peers::peers_of;
use super::{FIRST_BACKOFF, MAX_BACKOFF};
use crate::log_throttle::warn_throttled;
use crate::partition::context::CheckpointWrite;
use crate::partition::env::{Environment, ReplicaEvent};
use crate::partition::failure::{self, Loss};
use crate::partition::lifecycle::Lifecycle;
use crate::partition::state::Partition;
use crate::partition::{folders, replay};
use crate::protocol::Offset;
use crate::safety_rule::SafetyRule;
use crate::storage::journal::Replay;
use crate::storage::mend::{MendError, MendPlan, has_no_hole};
use crate::storage::repair::{Repair, RepairInput};
use crate::storage::{DamageMap, LogError};

/// The backoff before a failed step of replacing the log is tried again.
const REPLACE_BACKOFF: Duration = Duration::from_secs(1);

/// Returns when the log is worth opening again, its directory is offline, or the replica is stopping.
/// `is_reported` says that the controller knows of the loss. `was_just_mended` keeps a mend that does
/// not help from repeating.
pub(in crate::partition) async fn mend_offline_log<E: Environment>(
    partition: &Partition<E>,
    loss: Loss,
    is_reported: bool,
    was_just_mended: &mut bool,
) {
    let mut log = OfflineLog {
        partition,
        // A controller of format 1 leaves an only replica as leader, whatever it has lost.
        is_reported: is_reported && !partition.is_leader(),
        was_just_mended,
    };
    let damage_map = match !log.replay_journal().await || failure::is_only_copy(partition) {
        true => None,
        false => log.scan().await,
    };
    partition.set_lifecycle(Lifecycle::Offline(damage_map.clone()));
    let mendable = damage_map.as_deref().filter(|_| loss == Loss::Holes);
    let mut plan = mendable.and_then(MendPlan::of);
    let is_mended = match &mut plan {
        Some(plan) => log.fill_holes(plan).await,
        None => false,
    };
    if !is_mended {
        let good_offsets =
            (damage_map.as_ref()).map_or(Offset(0)..Offset(0), |it| it.good_offsets());
        log.replace(plan, good_offsets).await;
    }
    partition.set_lifecycle(Lifecycle::Offline(None));
}

struct OfflineLog<'a, E: Environment> {
    partition: &'a Partition<E>,
    is_reported: bool,
    was_just_mended: &'a mut bool,
}

impl<E: Environment> OfflineLog<'_, E> {
    fn may_go_on(&self) -> bool {
        !self.partition.is_stopping() && self.partition.dir().is_online()
    }

    /// Comes before any change to the files. False if the replica is stopping or the disk cannot read
    /// what the replay needs, so that the log cannot be mended in place.
    async fn replay_journal(&self) -> bool {
        let partition = self.partition;
        match Replay::is_needed(&partition.dir().disk, &partition.folder()).await {
            Ok(true) => {}
            listed => return listed.is_ok(),
        }
        while self.may_go_on() {
            match replay::replay(partition).await {
                Ok(()) => return true,
                Err(error) if error.is_unreadable() => return false,
                Err(error) => warn_throttled!("cannot replay the journal of {partition}: {error}"),
            }
            self.sleep(REPLACE_BACKOFF).await;
        }
        false
    }

    async fn scan(&self) -> Option<Rc<DamageMap<E::Disk>>> {
        let partition = self.partition;
        let scanned = async {
            let _permit = partition.dir().mends.acquire(1).await;
            let (checkpoint, epoch) = (partition.checkpoint(), partition.leader_epoch());
            let disk = partition.dir().disk.clone();
            let damage_map = DamageMap::scan(disk, partition.folder(), checkpoint, epoch).await;
            if let Some(error) = damage_map.as_ref().err().filter(|it| !it.is_not_found()) {
                warn!("cannot mend {partition}: {error}");
            }
            damage_map.ok()
        };
        let stopped = async {
            partition.wait_for_stop_request().await;
            None
        };
        scanned.or(stopped).await.map(Rc::new)
    }

    /// Tries until it has worked, or a peer with a whole log has shown that it will not.
    async fn fill_holes(&mut self, plan: &mut MendPlan<'_, E::Disk>) -> bool {
        let (partition, mut backoff) = (self.partition, FIRST_BACKOFF);
        while self.may_go_on() && !partition.is_leader() {
            let permit = partition.dir().mends.acquire(1).await;
            let segment_bytes = partition.config().segment_bytes;
            match plan.mend(&mut peers_of(partition), segment_bytes).await {
                // Opening the log again would only fail again.
                Ok(()) if std::mem::replace(self.was_just_mended, true) => return false,
                Ok(()) => {
                    partition.env().record(ReplicaEvent::Mended);
                    return true;
                }
                Err(MendError::Unavailable) => {}
                // The disk may recover, and there is no leader to copy from instead.
                Err(MendError::Storage(error)) if !partition.has_in_sync_peer() => {
                    warn_throttled!("cannot mend {partition} yet: {error}");
                }
                Err(error) => {
                    warn!("cannot mend {partition}: {error}");
                    return false;
                }
            }
            drop(permit);
            partition.changed.notified().or(self.sleep(backoff)).await;
            backoff = (backoff * 2).min(MAX_BACKOFF);
        }
        false
    }

    /// Ends early if the replica is stopping.
    async fn sleep(&self, duration: Duration) {
        let stopped = self.partition.wait_for_stop_request();
        stopped.or(self.partition.env().sleep(duration)).await;
    }

    fn may_fetch_anew(&self) -> bool {
        !self.partition.is_in_isr_or_elr() && self.partition.has_in_sync_peer()
    }

    /// Waits until the log may be fetched anew, and then makes room for the leader's records. If this
    /// replica is elected despite its report, which takes an unclean election, it keeps what it has.
    async fn replace(
        &mut self,
        plan: Option<MendPlan<'_, E::Disk>>,
        mut good_offsets: Range<Offset>,
    ) {
        let partition = self.partition;
        while self.may_go_on() {
            let result = if self.is_reported && failure::is_elected_despite_loss(partition) {
                self.accept_loss().await.map_err(|error| error.to_string())
            } else if self.may_fetch_anew() {
                match plan.as_ref().filter(|it| it.lacks_only_its_tail()) {
                    Some(plan) if !std::mem::replace(self.was_just_mended, true) => {
                        info!("{partition} gives up its damaged end, and fetches that again");
                        plan.cut_tail().await.map_err(|error| error.to_string())
                    }
                    _ if self.leader_has(&mut good_offsets).await => self.start_empty().await,
                    _ => {
                        self.sleep(REPLACE_BACKOFF).await;
                        continue;
                    }
                }
            } else if partition.is_in_isr_or_elr() && failure::has_peer_in_isr_or_elr(partition) {
                self.leave_isr_and_elr().await;
                continue;
            } else {
                let stopped = partition.wait_for_stop_request();
                let published = partition.context.image_changed.notified();
                let outage = partition.dir().state_changed.notified();
                (partition
                    .changed
                    .notified()
                    .or(published)
                    .or(outage)
                    .or(stopped))
                .await;
                continue;
            };
            match result {
                Ok(()) => return,
                Err(error) => warn!("cannot replace the log of {partition}: {error}"),
            }
            self.sleep(REPLACE_BACKOFF).await;
        }
    }

    async fn leave_isr_and_elr(&mut self) {
        let partition = self.partition;
        if self.is_reported {
            // One attempt only: a later one could undo an election.
            drop((partition.context).send_log_failure(failure::describe(partition, Loss::Whole)));
        } else {
            self.is_reported = failure::report_log_failure(partition, Loss::Whole).await;
        }
        let has_left = (partition.changed).wait_until(|| !partition.is_in_isr_or_elr());
        has_left.or(self.sleep(REPLACE_BACKOFF)).await;
    }

    /// An in-sync leader may have unnoticed damage, and this log the only good copy of that batch.
    /// Reading the batch makes the leader find its hole, and mend it from here.
    async fn leader_has(&self, offsets: &mut Range<Offset>) -> bool {
        let has_all = !SafetyRule::LeaderCheckBeforeReplacing.holds()
            || has_no_hole(&mut peers_of(self.partition)[0], offsets).await;
        has_all && self.may_fetch_anew()
    }

    async fn start_empty(&self) -> Result<(), String> {
        let (partition, dir) = (self.partition, self.partition.dir());
        // The folder goes first: without its checkpoints a damaged log could pass for a torn one.
        let moved = folders::set_aside_damaged(dir, &partition.topic, partition.id.index);
        moved.await.map_err(|error| error.to_string())?;
        dir.journal.synced_offsets.forget(partition.id).await;
        partition.high_watermark.set(Offset(0));
        let old = partition.last_checkpoint.take();
        if old.recovery_point.max(old.log_start) > Offset(0)
            && let Err(error) = partition.write_checkpoints(CheckpointWrite::Now).await
        {
            partition.last_checkpoint.set(old);
            return Err(error.to_string());
        }
        Ok(())
    }

    /// What `hayase repair` does.
    async fn accept_loss(&self) -> Result<(), LogError> {
        let partition = self.partition;
        replay::replay_readable(partition).await?;
        let known = RepairInput {
            topic: partition.id.topic,
            is_compacted: partition.config().cleanup_policy.compact,
            leader_epoch: partition.leader_epoch(),
            checkpoint: partition.checkpoint(),
            assigned_end: partition.high_watermark(),
            least_next_offset: Offset(0),
            commits_in_doubt: false,
        };
        let repair = Repair::plan(partition.dir().disk.clone(), partition.folder(), known).await?;
        repair.execute(partition.context.timestamp_ms()).await?;
        for finding in repair.findings() {
            let (first, last) = (finding.lost.start, finding.lost.end + -1);
            if !finding.lost.is_empty() {
                error!("by an unclean election, {partition} has lost offsets {first} to {last}");
            } else if finding.is_open_ended {
                error!("by an unclean election, {partition} has lost all from offset {first} on");
            }
        }
        for transaction in repair.transactions_in_doubt() {
            error!("in {partition}, {transaction}");
        }
        Ok(())
    }
}
