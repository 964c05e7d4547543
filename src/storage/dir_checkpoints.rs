//! The offset checkpoint files of one log directory of a stopped broker, whether Hayase or Kafka.

use std::collections::BTreeMap;
use std::path::Path;

use super::checkpoint::{self, FILES, HIGH_WATERMARKS, LOG_STARTS, RECOVERY_POINTS};
use super::kafka::FileEdit;
use super::{Checkpoint, LogError};
use crate::protocol::Offset;
use crate::runtime::RingDisk;

/// A topic's name and a partition's index.
pub type PartitionName = (String, i32);

/// The entries of each of [`FILES`].
#[derive(Default)]
pub struct DirCheckpoints([BTreeMap<PartitionName, Offset>; 3]);

impl DirCheckpoints {
    pub async fn read(dir: &Path) -> Result<Self, LogError> {
        let mut checkpoints = Self::default();
        for (entries, name) in checkpoints.0.iter_mut().zip(FILES) {
            let read = checkpoint::read(&RingDisk::default(), &dir.join(name)).await?;
            entries.extend(
                read.into_iter()
                    .map(|(topic, index, at)| ((topic, index), at)),
            );
        }
        Ok(checkpoints)
    }

    fn offset(&self, file: usize, name: &PartitionName) -> Offset {
        self.0[file].get(name).copied().unwrap_or_default()
    }

    pub fn of(&self, name: &PartitionName, clean_shutdown: bool) -> Checkpoint {
        Checkpoint {
            clean_shutdown,
            recovery_point: self.offset(RECOVERY_POINTS, name),
            log_start: self.offset(LOG_STARTS, name),
        }
    }

    pub fn high_watermark(&self, name: &PartitionName) -> Offset {
        self.offset(HIGH_WATERMARKS, name)
    }

    /// Adds a log that is durable up to its end. Its high watermark comes from `old`.
    pub fn add(&mut self, name: &PartitionName, log_start: Offset, log_end: Offset, old: &Self) {
        let high_watermark = old.high_watermark(name).min(log_end).max(log_start);
        self.0[RECOVERY_POINTS].insert(name.clone(), log_end);
        self.0[LOG_STARTS].insert(name.clone(), log_start);
        self.0[HIGH_WATERMARKS].insert(name.clone(), high_watermark);
    }

    pub fn to_edits(&self, dir: &Path) -> Vec<FileEdit> {
        let files = self.0.iter().zip(FILES);
        files
            .map(|(entries, name)| write(dir, name, entries))
            .collect()
    }
}

pub fn write(dir: &Path, name: &str, entries: &BTreeMap<PartitionName, Offset>) -> FileEdit {
    let entries = entries
        .iter()
        .map(|((topic, index), at)| (topic, *index, *at));
    FileEdit::write(dir.join(name), checkpoint::encode(entries))
}
