//! Replays one partition of `__consumer_offsets` into a new coordinator.
//!
//! A record that cannot be read fails the load. Going on without it could tell a consumer that it
//! has no offset, and make it skip records or read them again.

use std::error::Error;

use crate::config::BrokerConfig;
use crate::group::record::Record;
use crate::group::{Coordinator, Settings};
use crate::protocol::Offset;
use crate::protocol::batch::{Batch, BatchError, Batches};
use crate::runtime::{self, DiskFile, RingDisk};
use crate::storage::{Log, LogError, ReadError};

const READ_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("at offset {offset}: {cause}")]
pub(super) struct LoadError {
    offset: Offset,
    cause: Box<dyn Error>,
}

impl LoadError {
    /// Whether the fault is in this replica's bytes, so that another replica may do better.
    pub fn is_damage(&self) -> bool {
        let read = self.cause.downcast_ref::<ReadError>();
        matches!(read, Some(ReadError::Storage(LogError::Damaged(_))))
            || self.cause.is::<BatchError>()
    }
}

pub(super) async fn load(
    log: &Log<RingDisk>,
    config: &BrokerConfig,
) -> Result<Coordinator, LoadError> {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    let mut coordinator = Coordinator::new(settings(config), high ^ low);
    let mut offset = log.log_start();
    match replay(log, &mut offset, &mut coordinator).await {
        Ok(()) => Ok(coordinator),
        Err(cause) => Err(LoadError { offset, cause }),
    }
}

/// Leaves `next` at the batch that failed, if one does.
async fn replay(
    log: &Log<RingDisk>,
    next: &mut Offset,
    coordinator: &mut Coordinator,
) -> Result<(), Box<dyn Error>> {
    let mut scratch = Vec::new();
    while let Some(range) = log.read(*next, log.log_end(), READ_BYTES, true).await? {
        let bytes = range.file.read_at(range.position, range.length).await?;
        // Only a later batch may be cut short. This keeps damage from making the loop endless.
        Batch::parse(&bytes)?;
        for batch in Batches::new(&bytes) {
            let batch = batch?;
            batch.verify_checksum()?;
            for record in batch.records(&mut scratch)? {
                let record = record?;
                let (group, change) = Record::decode(record.key.unwrap_or_default(), record.value)?;
                coordinator.replay(&group, change);
            }
            if batch.header.last_offset() < *next {
                return Err("the offsets go backwards".into());
            }
            *next = batch.header.last_offset() + 1;
            runtime::yield_if_needed().await;
        }
    }
    Ok(())
}

fn settings(config: &BrokerConfig) -> Settings {
    Settings {
        min_session_timeout_ms: config.group_min_session_timeout_ms,
        max_session_timeout_ms: config.group_max_session_timeout_ms,
        initial_rebalance_delay_ms: config.group_initial_rebalance_delay_ms,
        max_members: config.group_max_size,
        max_offset_metadata_bytes: config.offset_metadata_max_bytes,
        offsets_retention_ms: config.offsets_retention_minutes * 60_000,
        retention_check_interval_ms: config.offsets_retention_check_interval_ms,
    }
}
