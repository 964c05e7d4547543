//! The errors of a log, and the Kafka error code of each.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::protocol::batch::BatchError;
use crate::protocol::{ErrorCode, LeaderEpoch, Offset, TopicId};

pub(super) const EIO: i32 = 5;

/// Corruption or loss of bytes that were once durable. Recovery leaves the file as it is.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is damaged at position {position}: {reason}", file.display())]
pub struct Damage {
    pub file: PathBuf,
    pub position: u64,
    pub reason: String,
}

/// An I/O error, damage, or a log that cannot take the operation in its present state.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LogError {
    #[error("{}: {cause}", path.display())]
    Io {
        path: PathBuf,
        cause: Arc<io::Error>,
    },
    #[error(transparent)]
    Damaged(#[from] Damage),
    #[error("the folder belongs to the topic with id {0}")]
    OtherTopic(TopicId),
    #[error("a crash has cut a compaction or a truncation short; one start of the broker ends it")]
    Unfinished,
    #[error(
        "the journal may hold records that the segments lack; a start of the broker replays it"
    )]
    NeedsReplay,
    #[error("the log takes no writes until it has been recovered")]
    Failed,
    #[error("its directory is offline")]
    DirectoryOffline,
    #[error("the log is closed")]
    Closed,
}

impl LogError {
    pub(super) fn damaged(file: PathBuf, position: u64, reason: impl ToString) -> Self {
        Self::Damaged(Damage {
            file,
            position,
            reason: reason.to_string(),
        })
    }

    /// Whether this is EIO: the device failed the read, or the file system's own checksum did.
    pub fn is_unreadable(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.raw_os_error() == Some(EIO))
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }

    pub fn is_disk_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded))
    }

    pub fn code(&self) -> ErrorCode {
        match self {
            Self::Closed => ErrorCode::NotLeaderOrFollower,
            _ => ErrorCode::KafkaStorageError,
        }
    }
}

/// Adds the file's path to an I/O error. The path is built only on failure.
pub(super) trait AtPath<T> {
    fn at<P: AsRef<Path>>(self, path: impl FnOnce() -> P) -> Result<T, LogError>;
}

impl<T> AtPath<T> for io::Result<T> {
    fn at<P: AsRef<Path>>(self, path: impl FnOnce() -> P) -> Result<T, LogError> {
        self.map_err(|cause| LogError::Io {
            path: path().as_ref().to_owned(),
            cause: Arc::new(cause),
        })
    }
}

/// Why a follower did not append one of its leader's batches.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CopyError {
    #[error(transparent)]
    Corrupt(#[from] BatchError),
    #[error("a batch has leader epoch {found}, and was fetched under {fetched_under}")]
    LaterEpoch {
        found: LeaderEpoch,
        fetched_under: LeaderEpoch,
    },
    #[error("a batch at offset {found} cannot follow a log that ends at {end}")]
    Misplaced { found: Offset, end: Offset },
    #[error(
        "it has been behind for delete.retention.ms, so compaction may have removed tombstones or markers that it needs"
    )]
    MissedDeletes,
    #[error(transparent)]
    Storage(#[from] LogError),
}

/// Why a request about an offset was not served.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the offset is outside the log")]
    OutOfRange,
    #[error(transparent)]
    Storage(#[from] LogError),
}

impl ReadError {
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::OutOfRange => ErrorCode::OffsetOutOfRange,
            Self::Storage(error) => error.code(),
        }
    }
}

/// Turns [`LogError::Damaged`] into `None`, and passes other errors on.
pub(super) fn none_if_damaged<T>(result: Result<T, LogError>) -> Result<Option<T>, LogError> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(LogError::Damaged(_)) => Ok(None),
        Err(error) => Err(error),
    }
}
