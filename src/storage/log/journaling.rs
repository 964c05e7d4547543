//! A log's side of the journal: which writes go through it, and leaving it before bytes change.

use std::rc::Rc;

use bytes::Bytes;
use smallvec::SmallVec;

use super::{Log, LogState};
use crate::protocol::{Offset, PartitionId};
use crate::runtime::{Disk, DiskFile, OpenMode};
use crate::safety_rule::SafetyRule;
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
        let is_durable = member.wait_until_durable(self.log_end()).await;
        (is_durable && self.state.borrow().check_status().is_ok()).then(|| member.durable_end())
    }

    /// Writes batches that end at `end` to the active segment, and to the journal if that takes them.
    /// The caller holds `writer`, and on success advances the log end before its next await.
    pub(super) async fn write_batches(
        &self,
        size_bytes: u64,
        parts: Vec<Bytes>,
        end: Offset,
    ) -> Result<(), LogError> {
        let journal = (self.journal.as_ref()).filter(|(journal, _)| {
            let state = self.state.borrow();
            // A log without a descriptor of its own is fsynced after each write anyway.
            let keeps_file = state.file_permit.is_some() && !state.has_temporary_permit();
            state.config.flush_messages == 1 && journal.takes(size_bytes) && keeps_file
        });
        let stage = self.state.borrow().stage();
        if let (Some((journal, id)), None | Some(Stage::Joining)) = (journal, stage) {
            Box::pin(self.join(journal, *id)).await;
        }
        let journal = journal.map(|(journal, id)| (&**journal, *id));
        if journal.is_some_and(|(journal, id)| self.defer(journal, id, size_bytes, &parts, end)) {
            return Ok(());
        }
        let copy = journal.map(|(journal, _)| (journal, SmallVec::<[_; 8]>::from(&parts[..])));
        self.write(size_bytes, parts).await?;

        let state = &mut *self.state.borrow_mut();
        if !copy.is_some_and(|(journal, parts)| state.journal(journal, size_bytes, &parts, end)) {
            (state.membership.iter()).for_each(|it| it.member.note_unjournaled(end));
        }
        Ok(())
    }

    /// Puts a write into the journal and the active file's tail. False if it must go to the file now.
    fn defer(
        &self,
        journal: &Journal<D>,
        id: PartitionId,
        size_bytes: u64,
        parts: &[Bytes],
        end: Offset,
    ) -> bool {
        let state = &mut *self.state.borrow_mut();
        let is_deferred = state.has_reserved(size_bytes)
            // That scan follows the segment's growth, perhaps through an older handle.
            && !state.active.segment.is_being_indexed()
            && journal.tails.has_room(state.active.tail_bytes, size_bytes)
            && state.journal(journal, size_bytes, parts, end);
        if is_deferred {
            let active = &mut state.active;
            let file = active
                .file
                .as_ref()
                .expect("a journaled log keeps its file");
            file.tail().append(active.size_bytes(), parts);
            journal.tails.hold(size_bytes);
            if active.tail_bytes == 0 {
                journal.tails.add_log(id);
            }
            active.tail_bytes += size_bytes;
        }
        is_deferred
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
        if let Some((journal, id)) = &self.journal
            && SafetyRule::SyncedOffsets.holds()
        {
            // A failure only weakens the checks of the next recovery.
            let _ = journal.synced_offsets.record(*id, synced).await;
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
