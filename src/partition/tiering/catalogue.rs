//! Keeps a leader's log and the catalogue of its remote log in agreement.

use tracing::{debug, error, info};

use crate::metadata::{Command, Outcome, RemoteChange};
use crate::partition::context::CheckpointWrite;
use crate::partition::env::Environment;
use crate::partition::open_log::OpenLog;
use crate::partition::state::Partition;
use crate::protocol::{ErrorCode, LeaderEpoch, Offset};
use crate::storage::{LogError, ReadError};

/// Has the controller commit the change, and waits until this replica sees it. After
/// `RequestTimedOut` the change may still be made. After any other error it never is.
pub(in crate::partition) async fn record<E: Environment>(
    partition: &Partition<E>,
    (leader_epoch, generation): (LeaderEpoch, u32),
    change: RemoteChange,
) -> Result<(), ErrorCode> {
    let command = Command::ChangeRemoteLog {
        partition: partition.id,
        leader_epoch,
        generation,
        change,
    };
    let context = &partition.context;
    match context.env.submit(command).await {
        Ok((Outcome::Refused(refusal), _)) => {
            debug!(
                "the remote log of {partition} stays as it is: {}",
                refusal.message
            );
            Err(refusal.code)
        }
        Ok((_, version)) => {
            let is_seen = || context.image().version() >= version;
            context.image_changed.wait_until(is_seen).await;
            Ok(())
        }
        Err(_) => Err(ErrorCode::RequestTimedOut),
    }
}

/// Raises the start of a tiered partition. The local log must start there or above already.
pub(in crate::partition) async fn trim<E: Environment>(
    partition: &Partition<E>,
    start: Offset,
) -> Result<(), ErrorCode> {
    let remote = partition.remote_log();
    if !partition.config().is_tiered || start <= remote.start {
        return Ok(());
    }
    partition.leader_log()?;
    let fence = (partition.leader_epoch(), remote.generation);
    record(partition, fence, RemoteChange::Trim(start)).await
}

/// Call before a replica begins to lead.
///
/// After an unclean election or a restore, the remote log has records that this log lacks, or others at
/// the same offsets. Those were committed, so this log gives way and goes on above them.
pub(in crate::partition) async fn agree_with_remote_log<E: Environment>(
    partition: &Partition<E>,
    open: &OpenLog<E::Disk>,
) {
    let (log, remote) = (&*open.log, partition.remote_log());
    let last = remote.end + -1;
    let (own, uploaded) = (log.epoch_at(last), remote.epoch_at(last));
    // Compaction, before the topic was tiered, can make an epoch seem to begin later than it did.
    let differs = last >= log.log_start().max(remote.start)
        && !log.may_have_gap(last..remote.end)
        && (own < uploaded || own != uploaded && partition.high_watermark() < remote.end);
    let gives_way = log.log_end() < remote.end || differs;
    let changed = if open.replication.borrow().is_leader() {
        // It has missed another leader's whole term. The log is opened again, without a role.
        if gives_way {
            partition.report_log_error(&log.fail(LogError::Failed));
        }
        return;
    } else if gives_way {
        info!(
            "{partition} goes on from offset {}, where its remote log ends",
            remote.end
        );
        let restarted = log
            .restart_at(remote.end, partition.context.timestamp_ms())
            .await;
        drop(partition.write_checkpoints(CheckpointWrite::Soon));
        // Leading with this log would reuse the offsets.
        restarted.map_err(|error| log.fail(error).into())
    } else if log.log_start() < remote.start {
        log.delete_before(remote.start).await.map(drop)
    } else {
        return;
    };
    if let Err(ReadError::Storage(error)) = changed {
        error!("cannot bring {partition} into line with its remote log: {error}");
        partition.report_log_error(&error);
    }
    partition.step(open, |it| it.handle_truncated(log));
}
