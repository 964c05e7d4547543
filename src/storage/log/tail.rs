//! Deferred segment writes. An append goes into the active file's
//! [`FileTail`](crate::runtime::FileTail), from where fetches read it, and reaches the file later:
//! with its neighbours if the journal has taken it, and otherwise before the next fsync.
//!
//! Only preallocated space is written late, so a full disk still rejects an append before it is
//! acknowledged. If the late write fails anyway, the log fails, and the journal is replayed into it.

use bytes::Bytes;

use super::{Log, LogState};
use crate::log_throttle::warn_throttled;
use crate::protocol::PartitionId;
use crate::runtime::{Disk, DiskFile};
use crate::storage::error::{AtPath, LogError};
use crate::storage::journal::Journal;

/// What [`Log::write_tail`] writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TailPart {
    All,
    /// Leaves the last, partial block of a log that writes directly.
    WholeBlocks,
}

impl<D: Disk> LogState<D> {
    /// Whether the segment has room set aside for a write of this size.
    pub(super) fn has_reserved(&self, size_bytes: u64) -> bool {
        let active = &self.active;
        !active.has_trailing_bytes
            && active.has_reservation
            && active.size_bytes() + size_bytes <= active.reserved_bytes
    }

    pub(super) fn can_defer(&self, journal: &Journal<D>, size_bytes: u64) -> bool {
        let active = &self.active;
        // Under any other policy a write could be acknowledged while it is in memory alone.
        self.config.flush_messages == 1
            && self.has_reserved(size_bytes)
            // That scan follows the segment's growth, perhaps through an older handle.
            && !active.segment.is_being_indexed()
            && (journal.tails).has_room(active.tail_bytes, size_bytes, active.direct.is_some())
    }

    /// Adds a write to the tail. [`Self::can_defer`] must hold.
    pub(super) fn defer(
        &mut self,
        (journal, id): (&Journal<D>, PartitionId),
        size_bytes: u64,
        parts: &[Bytes],
    ) {
        let active = &mut self.active;
        let file = active
            .file
            .as_ref()
            .expect("a journaled log keeps its file");
        let block_bytes = active.direct.as_ref().map_or(1, |_| D::BLOCK_BYTES);
        file.tail().append(active.size_bytes(), parts, block_bytes);
        journal.tails.hold(size_bytes);
        if active.tail_bytes == 0 {
            journal.tails.started.add(id);
        }
        let filling = active.tail_bytes + 1..=active.tail_bytes + size_bytes;
        active.tail_bytes += size_bytes;
        // A write that the journal does not take is about to be flushed anyway.
        if filling.contains(&journal.limits.direct_bytes) && journal.takes(size_bytes) {
            journal.tails.filled.add(id);
        }
    }
}

impl<D: Disk> Log<D> {
    /// Writes deferred bytes to the active segment, without an fsync. An error fails the log.
    pub async fn write_tail(&self, part: TailPart) -> Result<(), LogError> {
        match &self.journal {
            Some((journal, _)) if self.state.borrow().active.tail_bytes > 0 => {
                Box::pin(self.write_deferred_bytes(journal, part)).await
            }
            _ => Ok(()),
        }
    }

    async fn write_deferred_bytes(
        &self,
        journal: &Journal<D>,
        part: TailPart,
    ) -> Result<(), LogError> {
        let _guard = self.tail_writer.lock().await;
        let (segment, file, direct) = {
            let state = self.state.borrow();
            state.check_status()?;
            let active = &state.active;
            if active.tail_bytes == 0 {
                return Ok(());
            }
            let direct = active.direct.as_ref().map(|it| it.file.clone());
            (active.segment.clone(), active.open_file(), direct)
        };
        let (tail, is_cached) = (file.tail(), direct.is_some());
        let (mut range, blocks) = (tail.unwritten(), tail.unwritten_blocks());
        let write = async |position, parts: Vec<Bytes>| match parts.is_empty() {
            true => Ok(()),
            false => (file.write_at(position, parts).await.at(|| segment.path()))
                .map_err(|error| self.fail(error)),
        };
        let has_blocks = blocks.end >= blocks.start + journal.limits.direct_bytes / 2;
        match direct {
            Some(direct) if has_blocks => {
                // The edges go through the page cache, so that the file keeps its exact length.
                let whole_blocks = tail.slices(blocks.clone());
                write(range.start, tail.slices(range.start..blocks.start)).await?;
                if let Err(error) = direct.write_at(blocks.start, whole_blocks.clone()).await {
                    let path = segment.path();
                    warn_throttled!("cannot write directly to {}: {error}", path.display());
                    self.state.borrow_mut().traffic.use_page_cache();
                    // ext4 frees the preallocated space after such a failure.
                    self.state.borrow_mut().active.has_reservation = false;
                    write(blocks.start, whole_blocks).await?;
                }
                match part {
                    TailPart::All => write(blocks.end, tail.slices(blocks.end..range.end)).await?,
                    TailPart::WholeBlocks => range.end = blocks.end,
                }
            }
            Some(_) if part == TailPart::WholeBlocks => return Ok(()),
            _ => write(range.start, tail.slices(range.clone())).await?,
        }
        tail.note_written(range.end);
        self.release_tail(range.end - range.start);
        match is_cached {
            true => journal.cache.add(tail, range),
            false => tail.evict_below(range.end),
        }
        Ok(())
    }

    /// Returns memory to the journal's budget for tails.
    pub(super) fn release_tail(&self, size_bytes: u64) {
        let active = &mut self.state.borrow_mut().active;
        active.tail_bytes -= size_bytes;
        if let Some((journal, id)) = &self.journal {
            journal.tails.release(size_bytes);
            // Bytes that were deferred during the write need another.
            if active.tail_bytes > 0 {
                journal.tails.started.add(*id);
            }
            if active.tail_bytes >= journal.limits.direct_bytes {
                journal.tails.filled.add(*id);
            }
        }
    }
}
