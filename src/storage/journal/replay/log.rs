//! The replay of one log's records into its folder.

use std::collections::BTreeSet;

use bytes::Bytes;

use crate::protocol::{Offset, PartitionId};
use crate::runtime::{Disk, DiskFile, OpenMode};
use crate::storage::error::{AtPath, LogError};
use crate::storage::folder::{Folder, LOG, file_name};
use crate::storage::journal::frame::RecordHeader;
use crate::storage::journal::member::{marker_name, parse_marker};
use crate::storage::listing::Listing;
use crate::storage::open_files::small_file_permit;
use crate::storage::snapshot::RESUME;

pub(super) struct LogReplay<D> {
    folder: Folder<D>,
    pub partition: Option<PartitionId>,
    /// False if the folder is missing or cannot be listed.
    pub is_listed: bool,
    /// The ids of the folder's journal markers. Without a listing, those of the partition's records.
    pub markers: BTreeSet<u64>,
    /// The base offsets of the segments that may not have been fsynced.
    segments: Vec<Offset>,
    /// Each with its segment and position.
    records: Vec<(Offset, u32, Bytes)>,
    durable_end: Offset,
    /// False if the segments may have bytes in the page cache that are not on disk.
    is_synced: bool,
    outcome: Result<(), LogError>,
}

impl<D: Disk> LogReplay<D> {
    /// `None` if the folder has no journal marker.
    pub async fn list(folder: Folder<D>, partition: Option<PartitionId>) -> Option<Self> {
        let listed = folder.list().await;
        let entries = listed.as_deref().unwrap_or_default();
        let markers = BTreeSet::from_iter(entries.iter().filter_map(|it| parse_marker(&it.name)));
        // A resume point is written only after the log is fsynced that far.
        let listing = Listing::new(entries);
        let (synced, _) = listing.of(RESUME).next_back().unwrap_or_default();
        let mut segments = Vec::from_iter(listing.of(LOG).map(|(base, _)| base));
        let begun = segments.partition_point(|base| *base <= synced);
        (listed.is_err() || !markers.is_empty()).then(|| Self {
            folder,
            partition,
            is_listed: listed.is_ok(),
            markers,
            segments: segments.split_off(begun.saturating_sub(1)),
            records: Vec::new(),
            durable_end: Offset(0),
            is_synced: listed.is_ok(),
            outcome: listed.map(drop),
        })
    }

    fn is_missing(&self) -> bool {
        !self.is_listed && self.outcome.as_ref().is_err_and(LogError::is_not_found)
    }

    /// Why the folder keeps its markers.
    pub fn failure(&self) -> Option<&LogError> {
        self.outcome.as_ref().err().filter(|_| !self.is_missing())
    }

    /// A frame whose write failed may be readable and yet not on disk. So the records prove nothing
    /// until their segments are fsynced, unless the folder is gone.
    pub fn durable_end(&self) -> Option<Offset> {
        // Without a listing, nothing says which of several markers a truncation has voided.
        let is_proven = self.failure().is_none() && (self.is_listed || self.markers.len() == 1);
        Some(self.durable_end).filter(|end| *end > Offset(0) && is_proven)
    }

    pub fn fail(&mut self, error: &LogError) {
        if self.outcome.is_ok() {
            self.outcome = Err(error.clone());
        }
    }

    /// Gives the error that it clears.
    pub fn accept_unreadable(&mut self) -> Option<LogError> {
        let is_acceptable = self.is_synced && self.failure().is_some_and(LogError::is_unreadable);
        is_acceptable.then(|| std::mem::replace(&mut self.outcome, Ok(())).err())?
    }

    pub fn take(&mut self, header: &RecordHeader, record: &Bytes) {
        match self.is_listed {
            true => (self.records).push((header.segment, header.position, record.clone())),
            false => _ = self.markers.insert(header.marker_id),
        }
        if Some(header.partition) == self.partition {
            self.durable_end = self.durable_end.max(header.durable_end);
        }
    }

    /// Writes the records taken so far. A segment that is gone is not made again: retention has
    /// deleted it, or recovery reports it.
    pub async fn write(&mut self, syncs: bool) {
        let mut all = std::mem::take(&mut self.records);
        all.sort_by_key(|(segment, position, _)| (*segment, *position));
        for base in self.segments.clone() {
            let start = all.partition_point(|it| it.0 < base);
            let records = &all[start..all.partition_point(|it| it.0 <= base)];
            if (syncs || !records.is_empty())
                && let Err(error) = self.write_segment(base, records, syncs).await
            {
                self.is_synced = false;
                self.fail(&error);
            }
        }
    }

    /// A range that cannot be written fails the log, but does not stop the other ranges or the fsync.
    async fn write_segment(
        &mut self,
        base: Offset,
        records: &[(Offset, u32, Bytes)],
        syncs: bool,
    ) -> Result<(), LogError> {
        let (name, _permit) = (file_name(base, LOG), small_file_permit().await);
        let file = self.folder.open(&name, OpenMode::Existing).await?;
        let path = &self.folder.path(&name);
        let path = || path;
        for run in records.chunk_by(|a, b| a.1 as usize + a.2.len() == b.1 as usize) {
            let parts = || Vec::from_iter(run.iter().map(|it| it.2.clone()));
            let position = run[0].1.into();
            match file.write_at(position, parts()).await.at(path) {
                // A copy-on-write file system needs space even for bytes that it already has, and a
                // log must open in order to shrink.
                Err(error) if error.is_disk_full() => {
                    let wanted = parts().concat();
                    if file.read_at(position, wanted.len()).await.at(path)? != wanted {
                        return Err(error);
                    }
                }
                Err(error) if error.is_unreadable() => self.fail(&error),
                written => written?,
            }
        }
        match syncs {
            true => file.sync_data().await.at(path),
            false => Ok(()),
        }
    }

    pub async fn remove_markers(&mut self) {
        let remove = async {
            self.outcome.clone()?;
            for id in &self.markers {
                self.folder.remove(&marker_name(*id)).await?;
            }
            self.folder.sync().await
        };
        self.outcome = remove.await;
    }

    /// Whether a later replay may still need the records that this one could not apply.
    pub async fn needs_records(&self, is_assigned: impl Fn(PartitionId) -> bool) -> bool {
        if self.outcome.is_ok() {
            return false;
        }
        let is_own = |name: &str| parse_marker(name).is_some_and(|id| self.markers.contains(&id));
        match self.folder.list().await {
            Ok(entries) => entries.iter().any(|it| is_own(&it.name)),
            Err(error) => !error.is_not_found() || self.partition.is_some_and(is_assigned),
        }
    }
}
