//! Truncates a follower's log to where it diverges from its leader's, or restarts it at a new
//! offset.
//!
//! A truncation writes its plan and then reopens the log. So it takes the same code path with or
//! without a crash, and recovery rebuilds the producer state and the leader epochs.

use super::{Log, LogStatus, TailPart};
use crate::protocol::Offset;
use crate::runtime::{Disk, DiskFile};
use crate::storage::checkpoint::Checkpoint;
use crate::storage::error::{AtPath, LogError, ReadError};
use crate::storage::snapshot::ProducerState;
use crate::storage::truncation::{Keep, Truncation};

impl<D: Disk> Log<D> {
    /// Removes every batch that reaches `offset` or beyond, and the epochs that start there or
    /// later. Below the log start, this is [`Self::restart_at`].
    ///
    /// If batches were removed, the rest is durable on return. After an error the log is unchanged,
    /// unless it has failed: then the next open finds it either unchanged or truncated.
    pub async fn truncate(&self, offset: Offset, now_ms: i64) -> Result<(), LogError> {
        if offset >= self.log_end() {
            let _writer = self.writer.lock().await;
            let state = &mut *self.state.borrow_mut();
            state.epochs_file_is_stale |= state.epochs.truncate_from_end(offset);
            return state.check_writable();
        }
        Box::pin(self.truncate_and_reopen(offset, None, now_ms)).await
    }

    /// Removes everything and continues at `offset`, with the guarantees of [`Self::truncate`].
    pub async fn restart_at(&self, offset: Offset, now_ms: i64) -> Result<(), LogError> {
        self.restart_with(offset, &ProducerState::default(), now_ms)
            .await
    }

    /// Like [`Self::restart_at`], with the state that the producers had at `offset`.
    pub async fn restart_with(
        &self,
        offset: Offset,
        producers: &ProducerState,
        now_ms: i64,
    ) -> Result<(), LogError> {
        Box::pin(self.truncate_and_reopen(offset, Some(producers), now_ms)).await
    }

    async fn truncate_and_reopen(
        &self,
        offset: Offset,
        restart: Option<&ProducerState>,
        now_ms: i64,
    ) -> Result<(), LogError> {
        // A compaction pass can take minutes, so abort it instead of waiting.
        self.state.borrow_mut().stops_maintenance = true;
        let _maintenance = self.maintenance.lock().await;
        self.state.borrow_mut().stops_maintenance = false;
        let _guards = (self.snapshotter.lock().await, self.writer.lock().await);
        self.check_writable()?;

        let offset = offset.max(Offset(0));
        let (end, keep) = match restart.is_some() || offset < self.log_start() {
            true => (offset, Keep::Nothing),
            false => self.plan_truncation(offset).await?,
        };
        self.write_tail(TailPart::All).await?;
        if keep != Keep::Nothing {
            self.truncate_trailing_bytes().await?;
            self.flush().await?;
        }
        self.leave_journal().await?;
        let _flusher = self.flusher.lock().await;
        self.sync_metadata().await?;
        let (start, stale_through) = {
            let state = self.state.borrow();
            (state.start, state.stale_through.max(state.recovery_point))
        };
        let checkpoint = Checkpoint {
            clean_shutdown: false,
            recovery_point: end,
            log_start: if keep == Keep::Nothing { end } else { start },
        };
        let truncation = Truncation {
            end,
            stale_through,
            keep,
            resume: restart.map(|it| it.0.clone()).unwrap_or_default(),
        };
        truncation.write_plan(&self.folder).await?;
        let reopened = self.commit_and_reopen(checkpoint, now_ms).await;
        let mut fresh = (reopened.map_err(|error| self.fail(error))?.state).into_inner();
        fresh.epochs.truncate_from_end(end);
        {
            let state = &mut *self.state.borrow_mut();
            // No CRC covers a batch's epoch. If recovery has read another than was written, the
            // known one lets the scrub find that damage.
            let last = end + -1;
            if last >= fresh.start && fresh.epochs.at(last) != state.epochs.at(last) {
                fresh.epochs = state.epochs.clone();
                fresh.epochs.truncate_from_end(end);
            }
            (fresh.config, fresh.status) = (state.config.clone(), state.status);
            *state = fresh;
        }
        self.write_epochs_file().await;
        Ok(())
    }

    /// The log end without the batches that reach `offset`, and which files are kept.
    async fn plan_truncation(&self, offset: Offset) -> Result<(Offset, Keep), LogError> {
        let (segment, _) = self.state.borrow().segment_with(offset);
        let found = segment.seek(offset, self.interval_bytes()).await?;
        let first_lost = found.map(|(batch, _)| batch);
        let end = first_lost.map_or(offset, |batch| batch.header.base_offset.min(offset));
        if end < offset {
            // A damaged header can make a batch seem to reach `offset`, and would cost good records.
            match self.verify(end.max(self.log_start()), 1).await {
                Err(ReadError::Storage(error)) => return Err(error),
                Ok(_) | Err(ReadError::OutOfRange) => {}
            }
        }
        let kept_bytes = match first_lost {
            _ if end < self.log_start() => return Ok((end, Keep::Nothing)),
            Some(batch) if end > segment.base => batch.position,
            _ => return Ok((end, Keep::Segments)),
        };
        let position = kept_bytes - kept_bytes % D::largest_page_bytes();
        let length = (kept_bytes - position) as usize;
        let read = segment.file().await?.read_at(position, length).await;
        let last_page = read.at(|| segment.path())?;
        if last_page.len() < length {
            let reason = "the file has become shorter";
            return Err(LogError::damaged(segment.path(), position, reason));
        }
        let keep = Keep::Partial {
            segment: segment.base,
            position,
            last_page,
        };
        Ok((end, keep))
    }

    async fn commit_and_reopen(
        &self,
        checkpoint: Checkpoint,
        now_ms: i64,
    ) -> Result<Self, LogError> {
        if self.state.borrow().status != LogStatus::Open {
            return Err(LogError::Closed);
        }
        // The active segment is retired first, which makes new reads fail.
        let segments: Vec<_> = self.state.borrow().segments().cloned().collect();
        for segment in segments.iter().rev() {
            segment.retire().await;
            segment.close_file();
        }
        Truncation::commit(&self.folder).await?;
        let (disk, dir) = (self.folder.disk.clone(), self.folder.dir.clone());
        Self::open(disk, dir, self.topic, self.config(), checkpoint, now_ms).await
    }
}
