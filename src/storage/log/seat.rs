//! Opens and closes the active segment's file, for a log that has no lasting seat.
//!
//! The file is open exactly while the log has a seat. Without one, all of the segment is durable.

use super::{Active, Log, State};
use crate::runtime::Disk;
use crate::storage::error::LogError;
use crate::storage::open_files::Seat;

impl<D: Disk> Active<D> {
    /// For a segment that is being written, or has bytes to sync or to cut.
    pub(super) fn open_file(&self) -> D::File {
        self.file
            .clone()
            .expect("it is closed only once it is synced")
    }

    pub(super) fn close_file(&mut self) {
        self.file = None;
        self.segment.let_go();
    }
}

impl<D: Disk> State<D> {
    pub(super) fn has_lent_seat(&self) -> bool {
        self.seat.as_ref().is_some_and(|seat| seat.is_lent)
    }
}

impl<D: Disk> Log<D> {
    /// The caller is the writer. If the seat is lent, [`Self::flush_rolled`] gives it back.
    pub(super) async fn take_seat(&self) -> Result<(), LogError> {
        let seat = Seat::any().await;
        let segment = self.state.borrow().active.segment.clone();
        let file = segment.file().await?;
        let state = &mut *self.state.borrow_mut();
        (state.seat, state.active.file) = (Some(seat), Some(file));
        Ok(())
    }

    /// Syncs the active segment and closes its file. The caller holds the upkeep turn, or is alone.
    pub(super) async fn leave_seat(&self) -> Result<(), LogError> {
        let _writer = self.writer.lock().await;
        self.cut_leftovers().await?;
        self.flush().await?;
        let state = &mut *self.state.borrow_mut();
        state.active.close_file();
        state.seat = None;
        Ok(())
    }
}
