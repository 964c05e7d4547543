//! The task of one share partition: loads it, stores its changes, and ends its locks.
//!
//! One write is in flight, and the changes that arrive meanwhile share the next.

use std::time::Duration;

use futures_lite::FutureExt;

use super::dead_letters;
use super::host::ShareHost;
use crate::config::{ShareConfig, ShareOffsetReset};
use crate::coordinator::share::{LEASE_MS, NO_START, SharePartition, StateCall};
use crate::log_throttle::warn_throttled;
use crate::partition::env::Environment;
use crate::partition::leader_call::is_transient;
use crate::partition::tiering;
use crate::protocol::{ErrorCode, Offset};

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_millis(500);

pub(super) async fn run<E: Environment>(host: &ShareHost<E>) {
    let deposed = async {
        let partition = &host.partition;
        let has_ended = || !host.is_current() || partition.is_stopping();
        partition.changed.wait_until(has_ended).await;
        ErrorCode::NotLeaderOrFollower
    };
    let served = async {
        let Some(machine) = load(host).await else {
            return ErrorCode::NotLeaderOrFollower;
        };
        host.machine.replace(Some(machine));
        host.step(|_| ());
        let background = follow_log(host)
            .or(follow_settings(host))
            .or(expire_locks(host));
        store_changes(host)
            .or(background)
            .or(dead_letters::run(host))
            .await
    };
    host.end(deposed.or(served).await);
}

/// `None` once nobody wants it any more.
async fn load<E: Environment>(host: &ShareHost<E>) -> Option<SharePartition> {
    let (context, mut backoff) = (&host.partition.context, FIRST_BACKOFF);
    loop {
        let leader_epoch = host.leader_epoch;
        let loaded = async {
            let stored = host.call(StateCall::Load { leader_epoch }).await?;
            let stored = stored.ok_or(ErrorCode::GroupIdNotFound)?;
            let config = context.image().share_config(&host.key.group);
            let start = match stored.start {
                NO_START => first_start(host, &config).await?,
                start => start,
            };
            Ok(SharePartition::new(stored, start, config))
        };
        let refusal = match loaded.await {
            Ok(machine) => {
                host.refusal.set(None);
                return Some(machine);
            }
            Err(ErrorCode::FencedLeaderEpoch) => Some(ErrorCode::NotLeaderOrFollower),
            // No member of the group has been assigned the partition.
            Err(ErrorCode::GroupIdNotFound) => Some(ErrorCode::UnknownTopicOrPartition),
            Err(code) => Some(code).filter(|code| !is_transient(*code)),
        };
        if host.refusal.replace(refusal) != refusal {
            host.wake_all();
        }
        // After a refusal, only a further fetch is a reason to ask again.
        if refusal.is_some() {
            host.holders.take();
        }
        context.env.sleep(backoff).await;
        if host.holders.borrow().is_empty() {
            return None;
        }
        backoff = (backoff * 2).min(MAX_BACKOFF);
    }
}

/// Nothing is delivered before a lease, and the write that brings the first one stores this offset.
async fn first_start<E: Environment>(
    host: &ShareHost<E>,
    config: &ShareConfig,
) -> Result<Offset, ErrorCode> {
    let latest = host.partition.latest_offset()?;
    match config.offset_reset {
        ShareOffsetReset::Earliest => Ok(host.partition.log_start(&host.log)),
        ShareOffsetReset::Latest => Ok(latest),
        ShareOffsetReset::ByDuration { ago_ms } => {
            let since_ms = host
                .partition
                .context
                .timestamp_ms()
                .saturating_sub(ago_ms)
                .max(0);
            let found = tiering::offset_for_time(&host.partition, &host.log, since_ms, latest);
            Ok(found.await?.map_or(latest, |it| it.offset))
        }
    }
}

/// Returns when the share partition is no longer used, or has been fenced.
async fn store_changes<E: Environment>(host: &ShareHost<E>) -> ErrorCode {
    let (env, timeout_ms) = (
        host.partition.env(),
        host.partition.context.config.broker.share_write_timeout_ms,
    );
    let has_changes = || {
        host.machine
            .borrow()
            .as_ref()
            .is_some_and(SharePartition::has_changes)
            || !host.unstored.borrow().is_empty()
    };
    let is_unused = || host.holders.borrow().is_empty();
    loop {
        host.changed
            .wait_until(|| has_changes() || host.wants_lease.get() || is_unused())
            .await;
        if is_unused()
            && !has_changes()
            && host.step(SharePartition::next_dead_letter) == Some(None)
        {
            return ErrorCode::NotLeaderOrFollower;
        } else if !has_changes() && !host.wants_lease.get() {
            host.changed.notified().await;
            continue;
        }
        let changes = host
            .step(SharePartition::take_changes)
            .expect("it is loaded");
        let (mut waiting, began_ms, mut backoff) =
            (host.unstored.take(), env.steady_ms(), FIRST_BACKOFF);
        let sent_ms = loop {
            let sent_ms = env.steady_ms();
            match host.call(StateCall::Write(changes.clone())).await {
                Ok(_) => break sent_ms,
                Err(
                    ErrorCode::FencedLeaderEpoch
                    | ErrorCode::FencedStateEpoch
                    | ErrorCode::GroupIdNotFound,
                ) => {
                    return ErrorCode::NotLeaderOrFollower;
                }
                Err(code) if env.steady_ms() - began_ms >= timeout_ms.into() => {
                    warn_throttled!(
                        "cannot store a share group's progress in {}: {code}",
                        host.partition
                    );
                    host.is_slow.set(false);
                    let all = waiting.drain(..).chain(host.unstored.take());
                    all.for_each(|reply| reply.send(Err(ErrorCode::CoordinatorNotAvailable)));
                }
                Err(_) => {}
            }
            env.sleep(backoff).await;
            backoff = (backoff * 2).min(MAX_BACKOFF);
        };
        host.is_slow.set(env.steady_ms() >= sent_ms + LEASE_MS / 2);
        host.lease_end_ms.set(sent_ms + LEASE_MS);
        host.wants_lease.set(false);
        waiting.into_iter().for_each(|reply| reply.send(Ok(())));
        host.step(|_| ());
    }
}

async fn follow_log<E: Environment>(host: &ShareHost<E>) -> ErrorCode {
    loop {
        host.partition.readable_changed.notified().await;
        host.step(|it| it.follow_log_start(host.partition.log_start(&host.log)));
    }
}

async fn follow_settings<E: Environment>(host: &ShareHost<E>) -> ErrorCode {
    let context = &host.partition.context;
    loop {
        context.image_changed.notified().await;
        host.step(|it| it.config = context.image().share_config(&host.key.group));
    }
}

async fn expire_locks<E: Environment>(host: &ShareHost<E>) -> ErrorCode {
    let context = &host.partition.context;
    let next_ms =
        || (host.machine.borrow().as_ref()).map_or(i64::MAX, SharePartition::next_expiry_ms);
    loop {
        let due_ms = next_ms();
        let wait_ms = (due_ms < i64::MAX).then(|| due_ms - context.env.steady_ms());
        (host
            .changed
            .wait_until(|| next_ms() < due_ms)
            .or(context.sleep_ms(wait_ms)))
        .await;
        host.step(|it| it.expire(context.env.steady_ms()));
    }
}
