//! Replaces segments with their compacted file, in a crash-safe way.
//!
//! The file is written as `BASE.log.cleaned`, and the rename to `BASE.END.swap` is the commit
//! point. Recovery deletes a `.cleaned` file, and completes the replacement for a `.swap` file.

use std::ops::Range;

use crate::protocol::Offset;
use crate::runtime::{DirEntry, Disk};
use crate::storage::error::LogError;
use crate::storage::folder::{Folder, LOG, file_name, parse_file_name};
use crate::storage::index::{IndexEntry, OffsetEntry, TimeEntry};
use crate::storage::transactions::TXNINDEX;

pub const CLEANED: &str = "log.cleaned";
const SWAP: &str = "swap";

fn swap_name(offsets: &Range<Offset>) -> String {
    file_name(offsets.start, &file_name(offsets.end, SWAP))
}

/// Replaces the segments that start within `offsets` with the first one's `.cleaned` file, which
/// must be fsynced. The new segment has no index files afterwards.
pub(super) async fn commit<D: Disk>(
    folder: &Folder<D>,
    offsets: Range<Offset>,
) -> Result<(), LogError> {
    let cleaned = file_name(offsets.start, CLEANED);
    folder.rename(&cleaned, &swap_name(&offsets)).await?;
    finish(folder, offsets).await
}

async fn finish<D: Disk>(folder: &Folder<D>, offsets: Range<Offset>) -> Result<(), LogError> {
    folder.sync().await?;
    let replaced = |offset, suffix: &str| match offset == offsets.start {
        true => [OffsetEntry::SUFFIX, TimeEntry::SUFFIX, TXNINDEX].contains(&suffix),
        false => offsets.contains(&offset),
    };
    folder.remove_where(replaced).await?;
    folder.sync().await?;
    let log = file_name(offsets.start, LOG);
    folder.rename(&swap_name(&offsets), &log).await?;
    folder.sync().await
}

pub(super) fn is_decided(name: &str) -> bool {
    name.strip_suffix(SWAP)
        .is_some_and(|rest| parse_file_name(rest).is_some())
}

/// Completes or discards a swap that a crash interrupted. Returns whether the folder changed.
pub(super) async fn recover<D: Disk>(
    folder: &Folder<D>,
    entries: &[DirEntry],
) -> Result<bool, LogError> {
    let mut changed = false;
    for entry in entries {
        let Some((base, suffix)) = parse_file_name(&entry.name) else {
            continue;
        };
        match parse_file_name(suffix) {
            Some((end, SWAP)) => finish(folder, base..end).await?,
            None if suffix == CLEANED => folder.remove(&entry.name).await?,
            _ => continue,
        }
        changed = true;
    }
    Ok(changed)
}
