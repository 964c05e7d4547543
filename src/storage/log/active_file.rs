//! Opens and closes the active segment's file, for a log without a long-lived [`OpenFilePermit`].
//!
//! The file is open exactly while the log has a permit. While it has none, the whole segment is
//! durable.

use super::{ActiveSegment, Log, LogState};
use crate::runtime::Disk;
use crate::storage::error::LogError;
use crate::storage::open_files::OpenFilePermit;

impl<D: Disk> ActiveSegment<D> {
    /// Panics unless the segment is being written, or has bytes to fsync or to truncate.
    pub(super) fn open_file(&self) -> D::File {
        self.file
            .clone()
            .expect("it is closed only once it is synced")
    }

    pub(super) fn close_file(&mut self) {
        self.file = None;
        self.segment.close_file();
    }
}

impl<D: Disk> LogState<D> {
    pub(super) fn has_temporary_permit(&self) -> bool {
        self.file_permit
            .as_ref()
            .is_some_and(|file_permit| file_permit.is_temporary)
    }
}

impl<D: Disk> Log<D> {
    /// The caller holds `writer`. [`Self::flush_rolled`] returns a temporary permit.
    pub(super) async fn open_active_file(&self) -> Result<(), LogError> {
        let file_permit = OpenFilePermit::acquire().await;
        let segment = self.state.borrow().active.segment.clone();
        let file = segment.file().await?;
        segment.pin(file.clone());
        let state = &mut *self.state.borrow_mut();
        (state.file_permit, state.active.file) = (Some(file_permit), Some(file));
        Ok(())
    }

    /// Flushes the active segment, closes its file and returns the permit. The caller holds
    /// `snapshotter`, or is still opening the log.
    pub(super) async fn close_active_file(&self) -> Result<(), LogError> {
        let _writer = self.writer.lock().await;
        self.undo_failed_write().await?;
        self.flush().await?;
        let state = &mut *self.state.borrow_mut();
        assert_eq!(
            state.active.synced_bytes,
            state.active.size_bytes(),
            "a segment is closed with unsynced bytes"
        );
        state.active.close_file();
        state.file_permit = None;
        Ok(())
    }
}
