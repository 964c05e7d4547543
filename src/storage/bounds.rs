//! The `log-bounds` file: what DeleteRecords and compaction have done to a log. A log that neither
//! has touched has none.

use super::error::LogError;
use super::folder::{Folder, replace_file};
use crate::protocol::Offset;
use crate::runtime::Disk;

const BOUNDS_FILE: &str = "log-bounds";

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
        let text = format!(
            "version: 0\nlog_start: {}\ngaps_below: {}\nfirst_dirty: {}\naborts_from: {}\n\
             tombstones_due_ms: {}\n",
            self.log_start,
            self.gaps_below,
            self.first_dirty,
            self.aborts_from,
            self.tombstones_due_ms.unwrap_or(-1),
        );
        format!("{text}crc: {}\n", crc32c::crc32c(text.as_bytes()))
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let text = str::from_utf8(bytes).ok()?;
        let mut lines = text.lines().skip(1);
        let mut number = || lines.next()?.split_once(": ")?.1.parse::<i64>().ok();
        let bounds = Self {
            log_start: Offset(number()?),
            gaps_below: Offset(number()?),
            first_dirty: Offset(number()?),
            aborts_from: Offset(number()?),
            tombstones_due_ms: Some(number()?).filter(|due_ms| *due_ms != -1),
        };
        (bounds.to_text() == text).then_some(bounds)
    }
}
