//! Checks stored batches as a follower would, since reads pass them on unchecked.

use super::Log;
use crate::protocol::{LeaderEpoch, Offset};
use crate::runtime::Disk;
use crate::storage::error::LogError;

impl<D: Disk> Log<D> {
    /// Checks that recovery found no epoch beyond the partition's `current` one, since no checksum
    /// covers a batch's epoch.
    pub async fn verify_epochs(&self, current: LeaderEpoch) -> Result<(), LogError> {
        let last = self.state.borrow().epochs.starts.last().copied();
        let Some((found, offset)) = last.filter(|(found, _)| *found > current) else {
            return Ok(());
        };
        let (segment, _) = self.state.borrow().segment_with(offset);
        let batch = segment.seek(offset, self.interval_bytes()).await?;
        let position = batch.map_or(segment.size_bytes.get(), |it| it.0.position);
        let reason = format!("a batch has leader epoch {found}, and the partition only {current}");
        Err(LogError::damaged(segment.path(), position, reason))
    }

    /// Checks the first batch that ends at or after `offset`, if the log has one.
    pub async fn verify_batch(&self, mut offset: Offset) -> Result<(), LogError> {
        while (self.log_start()..self.log_end()).contains(&offset) {
            let (segment, end) = self.state.borrow().segment_with(offset);
            let has_batch = async {
                let found = segment.seek(offset, self.interval_bytes()).await?;
                let reached = found.as_ref().map_or(end, |it| it.0.header.base_offset);
                let position =
                    (found.as_ref()).map_or(segment.size_bytes.get(), |it| it.0.position);
                self.check_gap(&segment, position, offset..reached)?;
                let Some((batch, mut scanner)) = found else {
                    return Ok(false);
                };
                scanner.verify(&batch).await?;
                // The checksum does not cover the epoch.
                let (found, known) = (batch.header.leader_epoch, self.epoch_at(reached));
                match known.filter(|known| *known < found) {
                    Some(known) => {
                        let reason = format!("a batch has leader epoch {found}, not {known}");
                        Err(scanner.damage(position, reason))
                    }
                    None => Ok(true),
                }
            };
            match has_batch.await {
                // It was cut, compacted or deleted meanwhile.
                _ if segment.is_retired() => break,
                Ok(false) => offset = end,
                checked => return checked.map(drop),
            }
        }
        Ok(())
    }
}
