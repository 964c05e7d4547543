//! Why Kafka's metadata cannot be read.

use crate::protocol::batch::BatchError;
use crate::protocol::fields::FormatError;

#[derive(Debug, thiserror::Error)]
pub enum KraftError {
    #[error(
        "it holds a record of type {kind} and version {version}, which Kafka 3.9 to 4.4 do not write"
    )]
    UnknownRecord { kind: usize, version: usize },
    #[error("a record is malformed: {0}")]
    Malformed(#[from] FormatError),
    #[error("a batch is damaged: {0}")]
    Batch(#[from] BatchError),
    #[error("{0}")]
    Inconsistent(String),
}

impl KraftError {
    pub(super) fn inconsistent(problem: impl Into<String>) -> Self {
        Self::Inconsistent(problem.into())
    }
}
