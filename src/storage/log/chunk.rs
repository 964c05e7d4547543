//! A read-only log of one downloaded chunk, so that remote records are read by the same code as local
//! ones.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::{ActiveSegment, Log, LogState, LogStatus, UnsyncedMetadata};
use crate::config::TopicConfig;
use crate::protocol::batch::Batches;
use crate::protocol::{Offset, TopicId};
use crate::runtime::{Disk, DiskFile};
use crate::storage::bounds::Bounds;
use crate::storage::error::{AtPath, LogError};
use crate::storage::folder::Folder;
use crate::storage::index::Indexes;
use crate::storage::segment::Segment;
use crate::storage::transactions::{AbortedTxn, Transactions};

const INDEX_INTERVAL_BYTES: u32 = 4096;

impl<D: Disk> Log<D> {
    /// Writes the batches that begin below `below` to `file`, which has no name. `label` stands for it in messages. `aborted` is
    /// in the order of the markers, and may cover more than the chunk.
    pub async fn of_chunk(
        (disk, file, label): (D, D::File, PathBuf),
        (topic, config): (TopicId, Arc<TopicConfig>),
        (bytes, below): (Bytes, Offset),
        aborted: &[AbortedTxn],
    ) -> Result<Self, LogError> {
        let (mut base, mut end, mut size_bytes) = (None, Offset(0), 0);
        let mut indexes = Indexes::default();
        for batch in Batches::new(&bytes) {
            let damaged = |reason| LogError::damaged(label.clone(), size_bytes, reason);
            let header = batch.map_err(|error| damaged(error.to_string()))?.header;
            if header.base_offset < end || header.last_offset_delta < 0 {
                return Err(damaged("a batch is out of place".into()));
            }
            if header.base_offset >= below {
                break;
            }
            let base = *base.get_or_insert(header.base_offset);
            indexes.add(base, size_bytes, &header, INDEX_INTERVAL_BYTES);
            (end, size_bytes) = (
                header.last_offset() + 1,
                size_bytes + header.size_bytes() as u64,
            );
            disk.yield_if_needed().await;
        }
        let base = base.unwrap_or_default();
        file.write_at(0, vec![bytes]).await.at(|| &label)?;
        let mut transactions = Transactions::default();
        let overlaps = |it: &&AbortedTxn| it.first_offset < end && it.last_offset >= base;
        (aborted.iter().filter(overlaps)).for_each(|it| transactions.push_aborted(base, *it));
        let folder = Rc::new(Folder { disk, dir: label });
        let segment = Segment::new(&folder, base, size_bytes, 0);
        segment.attach(file.clone(), indexes);
        let state = LogState {
            config,
            status: LogStatus::Failed,
            closed: Default::default(),
            active: ActiveSegment::new(segment, file, 0),
            file_permit: None,
            start: base,
            recorded_start: None,
            end,
            has_lost_tail: false,
            recovery_point: end,
            membership: None,
            journal_after: Offset(0),
            traffic: Default::default(),
            // The uploader has checked each gap.
            bounds: Bounds {
                gaps_below: end,
                ..Bounds::default()
            },
            epochs: Default::default(),
            producers: Default::default(),
            transactions,
            rolled: Default::default(),
            resume: Default::default(),
            resume_ms: 0,
            unsynced: UnsyncedMetadata::default(),
            epochs_file_is_stale: false,
            stale_through: Offset(0),
            stops_maintenance: false,
        };
        Ok(Self::with_state(folder, topic, state))
    }

    /// For the log of a chunk: the partition's log start has reached `start`.
    pub fn hide_below(&self, start: Offset) {
        self.move_start(start.min(self.log_end()));
    }
}
