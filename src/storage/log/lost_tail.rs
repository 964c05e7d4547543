//! Appends the filler batches for offsets that a repair found to be lost from the log end.

use super::Log;
use crate::protocol::LeaderEpoch;
use crate::protocol::batch::Batches;
use crate::runtime::Disk;
use crate::storage::error::LogError;
use crate::storage::lost::{self, LOST_TAIL_FILE};

impl<D: Disk> Log<D> {
    pub fn has_lost_tail(&self) -> bool {
        self.state.borrow().has_lost_tail
    }

    /// A leader passes its `epoch`, and this appends and flushes the batches in `log-lost-tail`. A
    /// follower passes `None`, and will fetch them from its leader. Both remove the file. An error
    /// fails the log.
    pub async fn resolve_lost_tail(
        &self,
        epoch: Option<LeaderEpoch>,
        now_ms: i64,
    ) -> Result<(), LogError> {
        let resolve = async {
            if let Some(epoch) = epoch {
                self.append_lost_tail(epoch, now_ms).await?;
            }
            self.folder.remove(LOST_TAIL_FILE).await?;
            self.folder.sync().await
        };
        resolve.await.map_err(|error| self.fail(error))?;
        self.state.borrow_mut().has_lost_tail = false;
        Ok(())
    }

    async fn append_lost_tail(&self, epoch: LeaderEpoch, now_ms: i64) -> Result<(), LogError> {
        let tail = lost::read_tail(&self.folder).await?;
        for batch in Batches::new(&tail).flatten() {
            let (offset, last) = (
                batch.header.base_offset.max(self.log_end()),
                batch.header.last_offset(),
            );
            // A crash may have interrupted an earlier attempt, or the remote log may have some offsets.
            if offset <= last {
                let rest =
                    (offset > batch.header.base_offset).then(|| lost::filler(offset, last, epoch));
                let (header, bytes) = lost::with_offset_and_epoch(
                    rest.as_deref().unwrap_or(batch.bytes()),
                    offset,
                    epoch,
                );
                self.copy(&[header], bytes, now_ms).await?;
            }
        }
        self.flush().await.map(drop)
    }
}
