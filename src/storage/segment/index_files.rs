//! Loads, validates and writes a segment's index files.

use std::rc::Rc;

use super::{IndexSelector, Segment};
use crate::runtime::Disk;
use crate::storage::error::LogError;
use crate::storage::folder::{Durability, file_name};
use crate::storage::index::{Index, IndexEntry, Indexes, TimeEntry, newest_record_ms};
use crate::storage::open_files;

impl<D: Disk> Segment<D> {
    /// Reads and validates the index files of a closed segment, unless they are loaded already.
    pub(super) async fn load(self: &Rc<Self>, interval_bytes: u32) -> Result<(), LogError> {
        if self.indexes.borrow().is_some() {
            return Ok(());
        }
        Box::pin(async {
            let _guard = self.index_files.lock().await;
            if self.indexes.borrow().is_some() {
                return Ok(());
            }
            // Validation uses a scratch segment, so that no reader sees unvalidated indexes.
            let scratch = Self::new(&self.folder, self.base, self.size_bytes.get(), 0);
            match scratch.adopt_index_files(self.file().await?).await {
                Ok(()) => {
                    self.indexes.replace(scratch.indexes.take());
                    Ok(())
                }
                Err(_) => self.rebuild_locked(interval_bytes).await,
            }
        })
        .await
    }

    async fn adopt_index_files(self: &Rc<Self>, file: D::File) -> Result<(), LogError> {
        let (offsets, times) = (self.read_index().await?, self.read_index().await?);
        let (last, largest) = (offsets.last(), times.last());
        let indexes = Indexes {
            offsets,
            times,
            largest,
        };
        self.attach(file, indexes);
        // Retention relies on the last time index entry, so it must match its batch, and no later
        // batch may be newer.
        self.check_time_entry(largest).await?;
        let (mut next, mut scanner) = self.scan_at(last).await?;
        while let Some(batch) = next {
            if newest_record_ms(&batch.header) > largest.map_or(-1, |entry| entry.timestamp_ms) {
                return Err(self.bad_index::<TimeEntry>());
            }
            next = scanner.next().await?;
        }
        Ok(())
    }

    async fn read_index<E: IndexEntry>(&self) -> Result<Index<E>, LogError> {
        let bytes = self.folder.read(&file_name(self.base, E::SUFFIX)).await?;
        let index = bytes.and_then(|bytes| Index::from_file(&bytes));
        index.ok_or_else(|| self.bad_index::<E>())
    }

    /// Writes the index entries that are only in memory.
    pub async fn store_indexes(&self, durability: Durability) -> Result<(), LogError> {
        let _guard = self.index_files.lock().await;
        self.store_locked(durability).await
    }

    pub(super) async fn store_locked(&self, durability: Durability) -> Result<(), LogError> {
        if self.is_retired() {
            return Ok(());
        }
        self.store(|both| &mut both.offsets, durability).await?;
        self.store(|both| &mut both.times, durability).await
    }

    async fn store<E: IndexEntry>(
        &self,
        pick: IndexSelector<E>,
        durability: Durability,
    ) -> Result<(), LogError> {
        let (position, bytes) = pick(&mut self.indexes()).unstored();
        let was_exact = pick(&mut self.indexes()).file_is_exact;
        if was_exact && bytes.is_empty() && durability == Durability::Cached {
            return Ok(());
        }
        pick(&mut self.indexes()).file_is_exact = false;
        let name = file_name(self.base, E::SUFFIX);
        let has_trailing_bytes = !was_exact && position > 0;
        let _permit = open_files::small_file_permit().await;
        (self.folder)
            .write_from(
                &name,
                position,
                bytes.clone(),
                has_trailing_bytes,
                durability,
            )
            .await?;
        pick(&mut self.indexes()).mark_stored(&bytes);
        Ok(())
    }
}
