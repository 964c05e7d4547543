//! Fills the holes of an open log, while the rest of it is served.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::{error, info, warn};

use super::peers::peers_of;
use super::{FIRST_BACKOFF, MAX_BACKOFF};
use crate::partition::env::{Environment, ReplicaEvent};
use crate::partition::failure::{Loss, report_log_failure};
use crate::partition::lifecycle::Lifecycle;
use crate::partition::state::Partition;
use crate::protocol::{NodeId, Offset};
use crate::storage::mend::{MendError, has_no_hole};
use crate::storage::{Log, LogError};

/// Whether the open log cannot be mended, and can safely be replaced by a copy of the leader's.
pub(in crate::partition) fn must_give_up_log<E: Environment>(partition: &Partition<E>) -> bool {
    partition.needs_new_copy() && !partition.is_in_isr_or_elr() && partition.has_in_sync_peer()
}

/// Starts a task that lasts for as long as the open log has damage, unless there is one.
pub(in crate::partition) fn start_mending<E: Environment>(partition: &Rc<Partition<E>>) {
    if !partition.damage.is_being_mended.replace(true) {
        let owned = partition.clone();
        partition.env().spawn(async move {
            mend_until_whole(&owned).await;
            owned.damage.is_being_mended.set(false);
        });
    }
}

async fn mend_until_whole<E: Environment>(partition: &Partition<E>) {
    let (env, mut backoff) = (partition.env(), FIRST_BACKOFF);
    let (mut retry_ms, mut peer_is_whole_below) = (0, BTreeMap::new());
    while let Ok(log) = partition.log() {
        let is_newly_damaged = examine_reports(partition, &log).await;
        if partition.needs_new_copy() {
            if partition.is_in_isr_or_elr()
                && has_whole_peer(partition, &log, &mut peer_is_whole_below).await
            {
                report_log_failure(partition, Loss::Whole).await;
            }
            partition.has_work.notify();
        } else if log.end_of_hole(Offset(0)).is_none() {
            if let Some(open) = (partition.open_log().ok()).filter(|_| partition.is_impaired()) {
                partition.set_lifecycle(Lifecycle::Online(open));
                info!("{partition} is whole again");
            }
            return;
        } else if is_newly_damaged || env.steady_ms() >= retry_ms {
            if fill_holes(partition, &log, backoff).await {
                continue;
            }
            backoff = (backoff * 2).min(MAX_BACKOFF);
            retry_ms = env.steady_ms() + backoff.as_millis() as i64;
        }
        partition.damage.wait_for_one().or(env.sleep(backoff)).await;
    }
    partition.damage.clear();
}

/// Has no effect if `log` has been closed meanwhile.
fn mark_damaged<E: Environment>(
    partition: &Partition<E>,
    log: &Rc<Log<E::Disk>>,
    needs_new_copy: bool,
) -> bool {
    let open = (partition.open_log().ok()).filter(|open| Rc::ptr_eq(&open.log, log));
    let damaged = open.map(|open| Lifecycle::Damaged {
        open,
        needs_new_copy,
    });
    damaged.map(|it| partition.set_lifecycle(it)).is_some()
}

/// Two compacted logs may both have holes that neither can fill for the other. Leaving the ISR would
/// then stop the writes and mend nothing, so the peers' logs are read through first.
async fn has_whole_peer<E: Environment>(
    partition: &Partition<E>,
    log: &Log<E::Disk>,
    whole_below: &mut BTreeMap<NodeId, Offset>,
) -> bool {
    if !partition.has_in_sync_peer() || !partition.config().cleanup_policy.compact {
        return partition.has_in_sync_peer();
    }
    for mut peer in peers_of(partition) {
        let (node, is_in_sync) = (peer.node, |node| partition.assignment().isr.contains(&node));
        if is_in_sync(node) {
            let checked = whole_below.entry(node).or_default();
            let mut rest = log.log_start().max(*checked)..partition.high_watermark();
            let is_whole = has_no_hole(&mut peer, &mut rest).await;
            *checked = rest.start;
            if is_whole && is_in_sync(node) {
                return true;
            }
        }
    }
    false
}

/// Scans the reported segments for holes. True if that shows a whole log to be damaged.
async fn examine_reports<E: Environment>(partition: &Partition<E>, log: &Rc<Log<E::Disk>>) -> bool {
    while let Some(damage) = partition.damage.first() {
        match log.map_holes(&damage).await {
            Ok(()) | Err(LogError::Closed) => {}
            Err(error) => {
                error!("cannot examine {partition}: {error}");
                partition.report_log_error(&error);
            }
        }
        partition.damage.remove_first();
    }
    // A failed log may have cut off bytes that it could not sync. Recovery sees to that.
    let has_hole = !log.has_failed() && log.end_of_hole(Offset(0)).is_some();
    let is_new = has_hole && !partition.is_impaired();
    if is_new && mark_damaged(partition, log, false) {
        partition.env().record(ReplicaEvent::DamageFound);
    }
    is_new
}

/// False if the attempt is to be repeated after a backoff.
async fn fill_holes<E: Environment>(
    partition: &Partition<E>,
    log: &Rc<Log<E::Disk>>,
    backoff: Duration,
) -> bool {
    let _permit = partition.dir().mends.acquire(1).await;
    let Err(error) = log.mend(&mut peers_of(partition)).await else {
        partition.env().record(ReplicaEvent::Mended);
        partition.wake_fetches();
        return true;
    };
    match error {
        MendError::Storage(LogError::Closed | LogError::Failed) => {}
        MendError::Unavailable if backoff > FIRST_BACKOFF => {}
        MendError::Unavailable => error!(
            "{partition} is damaged, and {error}. The rest of it is served. If no copy is left, \
             `hayase repair` accepts the loss"
        ),
        // A new copy of the whole log would not fit either.
        MendError::Storage(error) if error.is_disk_full() => {
            warn!("cannot mend {partition}: {error}")
        }
        MendError::Mismatch | MendError::Storage(_) => {
            warn!("{partition} cannot be mended, and waits for a whole copy: {error}");
            mark_damaged(partition, log, true);
            return true;
        }
    }
    false
}
