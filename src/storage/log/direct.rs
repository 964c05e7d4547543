//! Switches a log between the page cache and direct writes, as its [`Traffic`] calls for.
//!
//! A log that writes directly puts every append into its file's tail, whatever the size.
//!
//! [`Traffic`]: super::traffic::Traffic

use std::rc::Rc;

use super::{Log, LogState};
use crate::protocol::Offset;
use crate::runtime::{Disk, DiskFile, Permit};
use crate::storage::error::LogError;
use crate::storage::file_range::FileRange;
use crate::storage::journal::Journal;
use crate::storage::open_files::{DescriptorPermit, spare_descriptor};

/// The active segment's second handle.
pub(super) struct DirectFile<F> {
    pub file: F,
    /// From here on, the segment's bytes have gone through the tail.
    pub tail_from: u64,
    _permits: (Permit, DescriptorPermit),
}

impl<D: Disk> LogState<D> {
    /// Whether a reader of `range`, which starts at `from`, is too far behind for the tail cache.
    fn is_behind(&self, from: Offset, range: &FileRange<D::File>, cache_bytes: u64) -> bool {
        let active = &self.active;
        let is_active = from >= active.segment.base;
        let closed_bytes = match self.closed.back() {
            _ if is_active => 0,
            Some(last) if from >= last.base => last.size_bytes.get(),
            _ => return true,
        };
        let is_evicted = |direct: &DirectFile<_>| {
            range.position >= direct.tail_from
                && range.file.tail().bytes_before(range.position, 1) > 0
        };
        closed_bytes + active.size_bytes() > range.position + cache_bytes
            || is_active && active.direct.as_ref().is_some_and(is_evicted)
    }
}

impl<D: Disk> Log<D> {
    pub(super) fn note_read(&self, from: Offset, range: &FileRange<D::File>) {
        let Some((journal, _)) = &self.journal else {
            return;
        };
        let state = &mut *self.state.borrow_mut();
        state.traffic.note_read(range.length as u64);
        if state.is_behind(from, range, journal.limits.cache_bytes) {
            state.traffic.use_page_cache();
        }
    }

    /// Decides how the log writes from now on. If directly, makes room in the tail for `size_bytes`,
    /// which may mean waiting for the disk. The caller holds `writer`.
    pub(super) async fn choose_write_path(
        &self,
        journal: &Rc<Journal<D>>,
        size_bytes: u64,
        now_ms: i64,
    ) -> Result<(), LogError> {
        {
            let state = &mut *self.state.borrow_mut();
            let busy_bytes = 2 * journal.limits.direct_bytes;
            if !state.traffic.note_write(size_bytes, busy_bytes, now_ms) {
                state.active.direct = None;
                return Ok(());
            }
            if state.active.direct.is_some() && state.can_defer(journal, size_bytes) {
                return Ok(());
            }
        }
        Box::pin(self.prepare_direct_write(journal, size_bytes)).await
    }

    async fn prepare_direct_write(
        &self,
        journal: &Journal<D>,
        size_bytes: u64,
    ) -> Result<(), LogError> {
        let (file, tail_from) = self.prepare_write(size_bytes).await?;
        {
            let state = self.state.borrow();
            if state.active.direct.is_some() || !state.has_reserved(size_bytes) {
                return Ok(());
            }
        }
        let open = async {
            let _permits = (journal.tails.admit_direct_log()?, spare_descriptor()?);
            Some(DirectFile {
                file: file.reopen_direct().await?,
                tail_from,
                _permits,
            })
        };
        let direct = open.await;
        // Only an empty tail changes its alignment.
        file.tail().evict_below(tail_from);
        let state = &mut *self.state.borrow_mut();
        match direct {
            Some(direct) => state.active.direct = Some(direct),
            None => state.traffic.use_page_cache(),
        }
        state.check_writable()
    }
}
