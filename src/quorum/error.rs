//! Why a command, or a start, failed.

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::protocol::{ErrorCode, NOTHING_CHANGED};

/// Why a command got no outcome.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum ControlError {
    #[error("{NOTHING_CHANGED}, because the metadata cannot be written: {0}")]
    NotWritten(String),
    #[error("{NOTHING_CHANGED}, because no controller with a majority of the voters answers: {0}")]
    NoController(String),
    #[error("the change may or may not have been made: {0}")]
    Unknown(String),
    #[error("the broker is stopping")]
    Stopped,
}

impl ControlError {
    /// Each of these codes is retriable.
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::NotWritten(_) => ErrorCode::KafkaStorageError,
            // With NOT_CONTROLLER, clients would retry on broker after broker and never show the
            // reason.
            Self::NoController(_) | Self::Unknown(_) => ErrorCode::RequestTimedOut,
            Self::Stopped => ErrorCode::NotController,
        }
    }

    /// Whether the command is sure to have no effect, now or later.
    pub fn was_not_attempted(&self) -> bool {
        matches!(self, Self::NotWritten(_) | Self::NoController(_))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum QuorumStartError {
    #[error("metadata file {}: {cause}", path.display())]
    Metadata { path: PathBuf, cause: io::Error },
    #[error("this node cannot join the cluster: {0}")]
    Refused(String),
    #[error("the broker was stopped before it was ready")]
    Interrupted,
    #[error("the control thread cannot start: {0}")]
    Thread(#[from] io::Error),
}
