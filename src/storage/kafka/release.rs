//! Leaves a partition folder as Kafka leaves one at a clean stop.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::edit::FileEdit;
use crate::config::TopicConfig;
use crate::protocol::{Offset, TopicId};
use crate::runtime::{DirEntry, Disk};
use crate::storage::bounds::Bounds;
use crate::storage::checkpoint::Checkpoint;
use crate::storage::epochs::EPOCHS_FILE;
use crate::storage::error::LogError;
use crate::storage::folder::{Folder, file_name, parse_file_name};
use crate::storage::listing::Listing;
use crate::storage::log::Log;
use crate::storage::snapshot::{RESUME, SNAPSHOT, encode_entries, parse_snapshot};

/// What Kafka's checkpoint files must say of a log, and how its folder must change.
#[derive(Debug)]
pub struct Release {
    pub log_start: Offset,
    pub log_end: Offset,
    /// The first offset that is not compacted.
    pub first_dirty: Offset,
    pub edits: Vec<FileEdit>,
}

/// Opens and closes the log, which finishes whatever a crash has interrupted. Until the edits are
/// applied, the folder is still one of ours. The journal must have been replayed.
pub async fn release<D: Disk>(
    disk: D,
    dir: PathBuf,
    topic: TopicId,
    config: Arc<TopicConfig>,
    checkpoint: Checkpoint,
    now_ms: i64,
) -> Result<Release, LogError> {
    let log = Log::open(disk.clone(), dir.clone(), topic, config, checkpoint, now_ms).await?;
    log.close().await?;
    let (folder, log_end) = (Folder { disk, dir }, log.log_end());
    let entries = folder.list().await?;
    let mut edits = own_file_removals(&entries, &folder.dir);
    // After a clean stop Kafka trusts this file, which closing a log writes only if it can.
    edits.push(FileEdit::write(folder.path(EPOCHS_FILE), log.epochs_text()));
    let offset = log.kafkas_snapshot_offset();
    let later = Listing::new(&entries)
        .of(SNAPSHOT)
        .filter(|(at, _)| *at > offset)
        .collect::<Vec<_>>();
    let path = |offset| folder.path(&file_name(offset, SNAPSHOT));
    edits.extend(
        later
            .into_iter()
            .map(|(at, _)| FileEdit::remove_file(path(at))),
    );
    // A snapshot that was saved at that offset knows more than can be worked out now.
    let saved = folder.read(&file_name(offset, SNAPSHOT)).await?;
    if log_end.0 > 0 && saved.is_none_or(|bytes| parse_snapshot(&bytes).is_err()) {
        let bytes = encode_entries(&log.snapshot_before(offset));
        edits.push(FileEdit::write(path(offset), bytes));
    }
    Ok(Release {
        log_start: log.log_start(),
        log_end,
        first_dirty: Bounds::read(&folder).await?.first_dirty,
        edits,
    })
}

/// Removes the files that only Hayase keeps up to date, from the folder `dir` with these entries.
/// They would mislead a later take-over.
pub fn own_file_removals(entries: &[DirEntry], dir: &Path) -> Vec<FileEdit> {
    let is_own = |name: &&String| {
        name.starts_with("log-")
            || *name == "last-caught-up"
            || parse_file_name(name).is_some_and(|(_, suffix)| suffix == RESUME)
    };
    let own = entries.iter().map(|entry| &entry.name).filter(is_own);
    own.map(|name| FileEdit::remove_file(dir.join(name)))
        .collect()
}
