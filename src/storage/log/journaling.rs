//! A log's side of the journal: which writes go through it, and leaving it before bytes change.

use std::rc::Rc;

use bytes::Bytes;
use smallvec::SmallVec;

use super::{Log, LogState};
use crate::protocol::{Offset, PartitionId};
use crate::runtime::{Disk, OpenMode};
use crate::storage::error::{AtPath, LogError};
use crate::storage::journal::{Journal, Member, SegmentWrite};
use crate::storage::open_files::small_file_permit;

/// A log's use of the journal under one journal marker.
pub(super) struct Membership {
    pub member: Rc<Member>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Creating the marker has failed so far, which does not prove that there is none.
    Joining,
    Joined,
    Leaving,
}

impl<D: Disk> LogState<D> {
    /// Everything below this offset is in fsynced segments or in the journal.
    pub(super) fn durable_end(&self) -> Offset {
        let journaled = self.membership.as_ref().map(|it| it.member.durable_end());
        self.recovery_point.max(journaled.unwrap_or_default())
    }

    pub(super) fn raise_recovery_point(&mut self, end: Offset) {
        self.recovery_point = self.recovery_point.max(end);
        if let Some(membership) = &self.membership {
            membership.member.note_flushed(self.recovery_point);
        }
    }

    /// Copies a write at the end of the active segment into the journal. False if it needs an fsync.
    fn journal(&self, journal: &Journal<D>, size_bytes: u64, parts: &[Bytes], end: Offset) -> bool {
        let Some(Membership {
            member,
            stage: Stage::Joined,
        }) = &self.membership
        else {
            return false;
        };
        let (segment, position) = (&self.active.segment, self.active.size_bytes());
        let write = SegmentWrite {
            segment: segment.base,
            position,
            parts,
            end,
        };
        // Replay needs the segment's name on disk, and only an fsync of the log puts it there.
        let needs_fsync = position == 0 || self.recovery_point < self.journal_after;
        let is_journaled = !needs_fsync && journal.append(member, write);
        if is_journaled {
            segment.protected_bytes.set(position + size_bytes);
        }
        is_journaled
    }

    fn note_unjournaled(&self, end: Offset) {
        (self.membership.iter()).for_each(|it| it.member.note_unjournaled(end));
    }

    fn stage(&self) -> Option<Stage> {
        self.membership.as_ref().map(|it| it.stage)
    }
}

impl<D: Disk> Log<D> {
    /// From now on, small writes go through `journal` if the topic syncs every write.
    pub fn use_journal(&mut self, journal: Rc<Journal<D>>, index: i32) {
        let topic = self.topic;
        self.journal = Some((journal, PartitionId { topic, index }));
    }

    /// Waits until the journal has made everything appended before the call durable, and gives how
    /// far the log is then durable. `None` if it takes [`Self::flush`].
    pub async fn wait_for_journal(&self) -> Option<Offset> {
        let member = self.state.borrow().membership.as_ref()?.member.clone();
        let (journal, id) = self.journal.as_ref()?;
        let is_durable = member.wait_until_durable(self.log_end()).await;
        let durable = member.durable_end();
        if is_durable && !member.is_recorded() {
            Box::pin(journal.synced_offsets.record(*id, durable)).await;
        }
        (is_durable && self.state.borrow().check_status().is_ok()).then_some(durable)
    }

    /// If the log's last write is in a backlog of frames, the wait for that write. Appends that are
    /// held back meanwhile lose little time, and then cost less together.
    pub fn journal_backlog(&self) -> Option<impl Future<Output = ()>> {
        self.journal.as_ref().filter(|(it, _)| it.has_backlog())?;
        let (state, end) = (self.state.borrow(), self.log_end());
        let member = state.membership.as_ref()?.member.clone();
        (member.is_pending(end)).then_some(async move { _ = member.wait_until_durable(end).await })
    }

    /// Writes batches that end at `end` to the active segment or its tail, and to the journal if that
    /// takes them. The caller holds `writer`, and on success advances the log end before its next await.
    pub(super) async fn write_batches(
        &self,
        size_bytes: u64,
        parts: Vec<Bytes>,
        end: Offset,
        now_ms: i64,
    ) -> Result<(), LogError> {
        let journal = (self.journal.as_ref()).filter(|_| {
            let state = self.state.borrow();
            // A log without a descriptor of its own is fsynced after each write anyway.
            let keeps_file = state.file_permit.is_some() && !state.has_temporary_permit();
            state.config.flush_messages == 1 && keeps_file
        });
        let Some((journal, id)) = journal else {
            self.state.borrow_mut().active.direct = None;
            self.write(size_bytes, parts).await?;
            self.state.borrow().note_unjournaled(end);
            return Ok(());
        };
        let is_small = journal.takes(size_bytes);
        if is_small && matches!(self.state.borrow().stage(), None | Some(Stage::Joining)) {
            Box::pin(self.join(journal, *id)).await;
        }
        self.choose_write_path(journal, size_bytes, now_ms).await?;
        let copy_to_journal = |parts: &[Bytes]| {
            let state = self.state.borrow();
            if !(is_small && state.journal(journal, size_bytes, parts, end)) {
                state.note_unjournaled(end);
            }
        };
        if self.state.borrow().can_defer(journal, size_bytes) {
            copy_to_journal(&parts);
            (self.state.borrow_mut()).defer((journal, *id), size_bytes, &parts);
        } else {
            let copy = SmallVec::<[_; 8]>::from(if is_small { &parts[..] } else { &[] });
            self.write(size_bytes, parts).await?;
            copy_to_journal(&copy);
        }
        Ok(())
    }

    /// Creates the marker. The fsync of the next write makes it durable.
    async fn join(&self, journal: &Journal<D>, id: PartitionId) {
        let member = {
            let state = &mut *self.state.borrow_mut();
            let membership = state.membership.get_or_insert_with(|| Membership {
                member: journal.admit(id, &self.folder.dir),
                stage: Stage::Joining,
            });
            membership.member.note_unjournaled(state.end);
            membership.member.note_flushed(state.recovery_point);
            membership.member.clone()
        };
        let _permit = small_file_permit().await;
        let created = self.folder.disk.open(&member.marker, OpenMode::Replace);
        if created.await.is_ok() {
            let state = &mut *self.state.borrow_mut();
            (state.unsynced.dir_entries, state.journal_after) = (true, state.end + 1);
            (state.membership.iter_mut()).for_each(|it| it.stage = Stage::Joined);
        }
    }

    /// Flushes the log and removes its marker, which voids its records in the journal once the folder
    /// is fsynced. Call before any stored byte changes or moves. The caller holds `writer`.
    pub(super) async fn leave_journal(&self) -> Result<(), LogError> {
        let member = match &mut self.state.borrow_mut().membership {
            Some(membership) => {
                membership.stage = Stage::Leaving;
                membership.member.clone()
            }
            None => return Ok(()),
        };
        let synced = self.flush().await?;
        member.retire();
        if let Some((journal, id)) = &self.journal {
            journal.synced_offsets.record(*id, synced).await;
        }
        let removed = self.folder.disk.remove_file(&member.marker).await;
        match removed.at(|| &member.marker) {
            Err(error) if !error.is_not_found() => return Err(error),
            _ => {}
        }
        let state = &mut *self.state.borrow_mut();
        (state.membership, state.unsynced.dir_entries) = (None, true);
        Ok(())
    }

    /// Like [`Self::leave_journal`], but takes `writer` itself, and is durable on return.
    pub(super) async fn void_journal_records(&self) -> Result<(), LogError> {
        {
            let _writer = self.writer.lock().await;
            self.leave_journal().await?;
        }
        self.folder.sync().await.map_err(|error| self.fail(error))
    }
}
