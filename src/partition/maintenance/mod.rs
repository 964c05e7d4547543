//! A manager's periodic work on its logs: retention, compaction, tiering and the scrub.
//!
//! Each round reads the topics' settings afresh, so a change needs no restart. No replica removes
//! anything at or above its own last stable offset, unless a transaction hangs.

mod compaction;
mod remote;
mod scrub;

use std::rc::Rc;
use std::time::Duration;

use super::env::Environment;
use super::manager::ReplicaManager;
use super::retention;

/// A broker that restarts more often than the interval must still get to its first retention check.
const FIRST_RETENTION_CHECK: Duration = Duration::from_secs(30);
const CAUGHT_UP_INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn start<E: Environment<Manager = ReplicaManager<E>>>(manager: &Rc<ReplicaManager<E>>) {
    let (env, config) = (manager.env(), manager.broker_config());
    env.spawn_background(check_retention(manager.clone()));
    if !config.is_alone() {
        env.spawn_background(record_caught_up_times(manager.clone()));
    }
    if manager.context.config.index == 0 && config.log_scrub_bytes_per_second > 0 {
        env.spawn_background(scrub::run(manager.clone()));
    }
    if env.store().is_some() {
        remote::start(manager);
    }
    if config.log_cleaner_enable {
        env.spawn_background(compaction::run(manager.clone()));
    }
}

/// Removes expired segments and forgets expired producers, every `log.retention.check.interval.ms`.
async fn check_retention<E: Environment>(manager: Rc<ReplicaManager<E>>) {
    let env = manager.env();
    let interval = Duration::from_millis(manager.broker_config().log_retention_check_interval_ms);
    env.sleep(interval.min(FIRST_RETENTION_CHECK)).await;
    loop {
        for partition in manager.partitions() {
            let Ok(log) = partition.log() else {
                continue;
            };
            log.expire_idle_state(env.now().earliest_ms);
            // Waiting for a compaction would hold up the other logs. It ends with a check of its own.
            if !log.is_under_maintenance() {
                retention::apply(&partition).await;
            }
            env.yield_if_needed().await;
        }
        env.sleep(interval).await;
    }
}

/// Tells each log when it was last known to hold every committed record. After an absence, that time
/// decides whether the follower can catch up with a compacted leader or may have missed tombstones.
async fn record_caught_up_times<E: Environment>(manager: Rc<ReplicaManager<E>>) {
    let env = manager.env();
    loop {
        env.sleep(CAUGHT_UP_INTERVAL).await;
        // A paused or cut-off broker may have left an ISR since its metadata was last confirmed.
        let unconfirmed_ms = env.steady_ms().saturating_sub(env.metadata_confirmed_ms());
        if unconfirmed_ms > manager.broker_config().broker_session_timeout_ms {
            continue;
        }
        let time_ms = env.now().earliest_ms - unconfirmed_ms;
        for partition in manager.partitions() {
            if let Some(log) = partition.log().ok().filter(|_| partition.is_in_isr()) {
                log.note_caught_up(partition.high_watermark(), time_ms);
                log.store_caught_up_if_due().await;
            }
            env.yield_if_needed().await;
        }
    }
}
