//! Deferred segment writes. A small append that the journal has taken goes into the active file's
//! [`FileTail`](crate::runtime::FileTail), from where fetches read it, and reaches the file later
//! with its neighbours.
//!
//! Only preallocated space is written late, so a full disk still rejects an append before it is
//! acknowledged. If the late write fails anyway, the log fails, and the journal is replayed into it.

use super::{Log, LogState};
use crate::runtime::{Disk, DiskFile};
use crate::storage::error::{AtPath, LogError};

impl<D: Disk> LogState<D> {
    /// Whether the segment has room set aside for a write of this size.
    pub(super) fn has_reserved(&self, size_bytes: u64) -> bool {
        let active = &self.active;
        !active.has_trailing_bytes
            && active.has_reservation
            && active.size_bytes() + size_bytes <= active.reserved_bytes
    }
}

impl<D: Disk> Log<D> {
    /// Writes the deferred bytes to the active segment, without an fsync. An error fails the log.
    pub async fn write_tail(&self) -> Result<(), LogError> {
        if self.state.borrow().active.tail_bytes == 0 {
            return Ok(());
        }
        Box::pin(async {
            let _guard = self.tail_writer.lock().await;
            let (segment, file) = {
                let state = self.state.borrow();
                state.check_status()?;
                match &state.active {
                    active if active.tail_bytes == 0 => return Ok(()),
                    active => (active.segment.clone(), active.open_file()),
                }
            };
            let (position, bytes) = file.tail().unwritten();
            let size_bytes = bytes.len();
            let written = file.write_at(position, vec![bytes]).await;
            (written.at(|| segment.path())).map_err(|error| self.fail(error))?;
            file.tail().note_written(size_bytes);
            self.release_tail(size_bytes as u64);
            Ok(())
        })
        .await
    }

    /// Returns memory to the journal's budget for tails.
    pub(super) fn release_tail(&self, size_bytes: u64) {
        self.state.borrow_mut().active.tail_bytes -= size_bytes;
        if let Some((journal, id)) = &self.journal {
            journal.tails.release(size_bytes);
            // Bytes that were deferred during the write need another.
            if self.state.borrow().active.tail_bytes > 0 {
                journal.tails.add_log(*id);
            }
        }
    }
}
