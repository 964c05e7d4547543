//! The `log-bounds` file, which records how far DeleteRecords and compaction have advanced. A log
//! has the file only once one of them has run.

use super::error::LogError;
use super::folder::{Folder, replace_file};
use super::numbers::NumbersFile;
use crate::protocol::Offset;
use crate::runtime::Disk;

pub(super) const BOUNDS_FILE: &str = "log-bounds";

/// The log is always flushed up to each of these offsets before the offset is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Bounds {
    pub log_start: Offset,
    /// Missing offsets below this are compaction gaps. At or above it they are damage.
    pub gaps_below: Offset,
    /// The first uncompacted offset. No key occurs twice below it.
    pub first_dirty: Offset,
    /// Compaction has removed all aborted records below this, so earlier segments need no
    /// `.txnindex`.
    pub aborts_from: Offset,
    /// The earliest delete horizon among the tombstones and markers that compaction has kept.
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

    pub fn to_text(self) -> String {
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
