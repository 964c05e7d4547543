//! Each shard's background tasks, which apply retention and compaction to the logs it owns.
//!
//! They read a topic's settings afresh at every round, so a change needs no restart. No replica
//! touches anything at or above its own last stable offset, unless a transaction hangs. Only the
//! leader decides what retention deletes.

mod caught_up;
mod compaction;
mod retention;

use std::rc::Rc;

use tracing::error;

pub(super) use self::retention::retain;
use super::partition::Partition;
use super::shard::Shard;
use crate::runtime;
use crate::storage::LogError;

pub(super) fn start(shard: &Rc<Shard>) {
    runtime::spawn_background(retention::run(shard.clone()));
    if !shard.config().is_alone() {
        runtime::spawn_background(caught_up::run(shard.clone()));
    }
    if shard.config().log_cleaner_enable {
        runtime::spawn_background(compaction::run(shard.clone()));
    }
}

fn report(partition: &Partition, work: &str, fault: &LogError) {
    // A log that closes under its maintenance is no fault.
    if !matches!(fault, LogError::Closed) {
        error!("cannot {work} {partition}: {fault}");
        match fault {
            LogError::Damaged(_) => partition.notice_damage(),
            _ => partition.notice_failure(),
        }
    }
}
