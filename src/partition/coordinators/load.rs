//! Replays one partition of an internal topic into a new coordinator.
//!
//! A record that cannot be read fails the load. Going on without it could tell a consumer that it
//! has no offset, and make it skip records or read them again.

use std::error::Error;

use crate::coordinator::StateMachine;
use crate::partition::env::Environment;
use crate::protocol::Offset;
use crate::protocol::batch::Batches;
use crate::storage::{Log, LogError, ReadError};

const READ_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("at offset {offset}: {cause}")]
pub(super) struct LoadError {
    offset: Offset,
    cause: Box<dyn Error>,
}

impl LoadError {
    /// The error, if it is in this replica's files.
    pub fn in_log(&self) -> Option<&LogError> {
        match self.cause.downcast_ref()? {
            ReadError::Storage(fault) => Some(fault),
            ReadError::OutOfRange => None,
        }
    }
}

pub(super) async fn load<E: Environment, C: StateMachine>(
    env: &E,
    log: &Log<E::Disk>,
    mut coordinator: C,
) -> Result<C, LoadError> {
    let mut offset = log.log_start();
    match replay(env, log, &mut offset, &mut coordinator).await {
        Ok(()) => Ok(coordinator),
        Err(cause) => Err(LoadError { offset, cause }),
    }
}

/// Leaves `next` at the batch that failed, if one does.
async fn replay<E: Environment>(
    env: &E,
    log: &Log<E::Disk>,
    next: &mut Offset,
    coordinator: &mut impl StateMachine,
) -> Result<(), Box<dyn Error>> {
    let mut scratch = Vec::new();
    while let Some(bytes) = log.read_verified(*next, READ_BYTES).await? {
        for batch in Batches::new(&bytes) {
            let batch = batch?;
            coordinator.replay_batch(&batch, &mut scratch)?;
            *next = batch.header.last_offset() + 1;
            env.yield_if_needed().await;
        }
    }
    Ok(())
}
