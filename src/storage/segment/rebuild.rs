//! Rebuilds a segment's indexes from its log. If it is the log that is wrong, the segment remembers
//! where, and indexes what can still be read.

use std::rc::Rc;

use tracing::{error, warn};

use super::Segment;
use crate::protocol::Offset;
use crate::runtime::Disk;
use crate::storage::error::{Damage, LogError};
use crate::storage::folder::{Durability, file_name};
use crate::storage::index::{Entry, Indexes, OffsetEntry};
use crate::storage::scan::Located;

/// What a rebuild found wrong with the log file.
pub(super) struct Harm {
    first: Damage,
    /// Where each bad stretch starts, in order.
    positions: Vec<u64>,
}

impl<D: Disk> Segment<D> {
    pub async fn rebuild(self: &Rc<Self>, interval_bytes: u32) -> Result<(), LogError> {
        let _guard = self.index_files.lock().await;
        Box::pin(self.rebuild_locked(interval_bytes)).await
    }

    /// Rebuilds the indexes after `fault`, unless the log is already known to be the cause.
    pub(super) async fn mend(
        self: &Rc<Self>,
        fault: LogError,
        interval_bytes: u32,
    ) -> Result<(), LogError> {
        let _guard = self.index_files.lock().await;
        if self.is_in_log(&fault) && self.harm.borrow().is_some() {
            return Ok(());
        }
        Box::pin(self.rebuild_locked(interval_bytes)).await
    }

    pub(super) fn is_in_log(&self, fault: &LogError) -> bool {
        matches!(fault, LogError::Damaged(damage) if damage.file == self.path())
    }

    /// The first damage in the log file, if a rebuild has met any.
    pub fn damage(&self) -> Option<Damage> {
        self.harm.borrow().as_ref().map(|harm| harm.first.clone())
    }

    /// Where the first known damage after `position` starts.
    pub fn damage_after(&self, position: u64) -> Option<u64> {
        let harm = self.harm.borrow();
        let positions = &harm.as_ref()?.positions;
        positions
            .get(positions.partition_point(|at| *at <= position))
            .copied()
    }

    /// Where the old offset index says that batches start.
    async fn landmarks(&self) -> Result<Vec<OffsetEntry>, LogError> {
        let stored = self
            .folder
            .read(&file_name(self.base, OffsetEntry::SUFFIX))
            .await?;
        let recent = self
            .indexes
            .borrow()
            .as_ref()
            .map(|both| both.offsets.unstored().1);
        let parts = stored.iter().chain(&recent);
        let entries = parts.flat_map(|bytes| bytes.chunks_exact(OffsetEntry::BYTES));
        Ok(entries.map(OffsetEntry::parse).collect())
    }

    /// The first of `landmarks` behind `position` that is a batch from offset `from` on.
    async fn find_footing(
        self: &Rc<Self>,
        landmarks: &mut impl Iterator<Item = OffsetEntry>,
        position: u64,
        from: Offset,
    ) -> Result<Option<Located>, LogError> {
        for entry in landmarks.filter(|entry| u64::from(entry.position) > position) {
            match self.scan_at(Some(entry)).await {
                Ok((Some(batch), _)) if batch.header.base_offset >= from => return Ok(Some(batch)),
                Ok(_) | Err(LogError::Damaged(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    /// Indexes the good batches. Behind a bad header it goes on where the old index knows a batch.
    async fn index_log(
        self: &Rc<Self>,
        interval_bytes: u32,
    ) -> Result<(Indexes, Option<Box<Harm>>), LogError> {
        let (mut indexes, mut harm) = (Indexes::default(), None::<Box<Harm>>);
        let mut note = |damage: Damage| match &mut harm {
            Some(harm) => harm.positions.push(damage.position),
            None => {
                let positions = vec![damage.position];
                harm = Some(Box::new(Harm {
                    first: damage,
                    positions,
                }));
            }
        };
        let mut landmarks = self.landmarks().await?.into_iter();
        let mut scanner = self.scan_from(0).await?;
        // No checksum covers a batch's offset, so it waits until the next batch bears it out.
        let mut waiting: Option<(Located, u32)> = None;
        let (mut indexed_below, mut spacing_bytes) = (self.base, interval_bytes);
        loop {
            // The active segment grows meanwhile.
            scanner.rest.end = self.size_bytes.get();
            let next = match scanner.next().await {
                Err(LogError::Damaged(damage)) => {
                    let position = damage.position;
                    note(damage);
                    let footing = self
                        .find_footing(&mut landmarks, position, indexed_below)
                        .await?;
                    if let Some(batch) = footing {
                        scanner = self.scan_from(batch.position).await?;
                        // Only an entry of its own leads a reader past the damage.
                        spacing_bytes = 0;
                        continue;
                    }
                    None
                }
                next => next?,
            };
            if let Some((batch, spacing_bytes)) = waiting.take()
                && next.is_none_or(|next| next.header.base_offset > batch.header.last_offset())
            {
                indexes.add(self.base, batch.position, &batch.header, spacing_bytes);
                indexed_below = batch.header.last_offset() + 1;
            }
            let Some(batch) = next else {
                indexes.note_largest();
                return Ok((indexes, harm));
            };
            match scanner.verify(&batch).await {
                Ok(()) => {
                    waiting = Some((batch, std::mem::replace(&mut spacing_bytes, interval_bytes)))
                }
                Err(LogError::Damaged(damage)) => note(damage),
                Err(error) => return Err(error),
            }
        }
    }

    pub(super) async fn rebuild_locked(
        self: &Rc<Self>,
        interval_bytes: u32,
    ) -> Result<(), LogError> {
        self.check_live()?;
        let (indexes, harm) = self.index_log(interval_bytes).await?;
        self.indexes.replace(Some(Box::new(indexes)));
        self.harm.replace(harm);
        if let Some(damage) = self.damage() {
            // The old index files stay, since they fit the log once it has been restored.
            error!("{damage}");
            return Ok(());
        }
        warn!("rebuilt the indexes of {}", self.path().display());
        if let Err(error) = self.store_locked(Durability::Synced).await {
            warn!("keeping rebuilt indexes in memory: {error}");
        }
        Ok(())
    }
}
