//! Each shard's background tasks, which apply retention and compaction to the logs it owns, and the scrub.
//!
//! They read a topic's settings afresh at every round, so a change needs no restart. No replica
//! touches anything at or above its own last stable offset, unless a transaction hangs. Only the
//! leader decides what retention deletes.

mod caught_up;
mod compaction;
mod retention;
mod scrub;

use std::rc::Rc;

use tracing::error;

pub(super) use self::retention::retain;
use super::partition::Partition;
use super::shard::{Shard, ShardId};
use crate::runtime;
use crate::storage::LogError;

pub(super) fn start(shard: &Rc<Shard>) {
    runtime::spawn_background(retention::run(shard.clone()));
    if !shard.config().is_alone() {
        runtime::spawn_background(caught_up::run(shard.clone()));
    }
    if shard.id == ShardId::FIRST && shard.config().log_scrub_bytes_per_second > 0 {
        runtime::spawn_background(scrub::run(shard.clone()));
    }
    if shard.config().log_cleaner_enable {
        runtime::spawn_background(compaction::run(shard.clone()));
    }
}

fn report(partition: &Partition, work: &str, fault: &LogError) {
    // A log that closes under its maintenance is no fault.
    if !matches!(fault, LogError::Closed) {
        error!("cannot {work} {partition}: {fault}");
        partition.notice_fault(fault);
    }
}
