//! The `log-bounds` file: what DeleteRecords and compaction have done to a log. A log that neither
//! has touched has none.

use super::error::LogError;
use super::folder::{Folder, replace_file};
use super::numbers::NumbersFile;
use crate::protocol::Offset;
use crate::runtime::Disk;

pub(super) const BOUNDS_FILE: &str = "log-bounds";

/// The log was flushed up to each of these offsets before it was stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Bounds {
    pub log_start: Offset,
    /// Below this, missing offsets are compaction's work. From here on they are a fault.
    pub gaps_below: Offset,
    /// No key occurs twice below this.
    pub first_dirty: Offset,
    /// No aborted record is left below this, so the aborts of earlier segments need no index.
    pub aborts_from: Offset,
    /// When the first of the tombstones and markers that compaction has kept may go.
    pub tombstones_due_ms: Option<i64>,
}

const FORMAT: NumbersFile<5> = NumbersFile {
    name: BOUNDS_FILE,
    keys: [
        "log_start",
        "gaps_below",
        "first_dirty",
        "aborts_from",
        "tombstones_due_ms",
    ],
};

impl Bounds {
    pub async fn read<D: Disk>(folder: &Folder<D>) -> Result<Self, LogError> {
        let Some(bytes) = folder.read(BOUNDS_FILE).await? else {
            return Ok(Self::default());
        };
        Self::parse(&bytes).ok_or_else(|| {
            LogError::damaged(
                folder.path(BOUNDS_FILE),
                0,
                "it does not match its checksum",
            )
        })
    }

    pub async fn write<D: Disk>(&self, folder: &Folder<D>) -> Result<(), LogError> {
        let text = self.to_text();
        replace_file(&folder.disk, &folder.path(BOUNDS_FILE), text.into()).await
    }

    fn to_text(self) -> String {
        FORMAT.to_text([
            self.log_start.0,
            self.gaps_below.0,
            self.first_dirty.0,
            self.aborts_from.0,
            self.tombstones_due_ms.unwrap_or(-1),
        ])
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let [log_start, gaps_below, first_dirty, aborts_from, due_ms] = FORMAT.parse(bytes)?;
        Some(Self {
            log_start: Offset(log_start),
            gaps_below: Offset(gaps_below),
            first_dirty: Offset(first_dirty),
            aborts_from: Offset(aborts_from),
            tombstones_due_ms: Some(due_ms).filter(|due_ms| *due_ms != -1),
        })
    }
}
