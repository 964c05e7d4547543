//! A read-only log of one downloaded chunk, so that remote records are read by the same code as local
//! ones.

use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use super::{ActiveSegment, Log, LogState, LogStatus, UnsyncedMetadata};
use crate::config::TopicConfig;
use crate::protocol::{Offset, TopicId};
use crate::runtime::Disk;
use crate::storage::bounds::Bounds;
use crate::storage::error::LogError;
use crate::storage::folder::Folder;
use crate::storage::index::Indexes;
use crate::storage::scan::Scanner;
use crate::storage::segment::Segment;
use crate::storage::transactions::{AbortedTxn, Transactions};

const INDEX_INTERVAL_BYTES: u32 = 4096;

impl<D: Disk> Log<D> {
    /// Indexes the batches of `file`, which has no name, that begin within `offsets`. `label` stands for
    /// it in messages. `aborted` is in the order of the markers, and may cover more than the chunk.
    pub async fn of_chunk(
        (disk, file, label): (D, D::File, PathBuf),
        (topic, config): (TopicId, Arc<TopicConfig>),
        (file_bytes, offsets): (u64, Range<Offset>),
        aborted: &[AbortedTxn],
    ) -> Result<Self, LogError> {
        let (folder, base) = (Rc::new(Folder { disk, dir: label }), offsets.start);
        let (mut indexes, mut end, mut size_bytes) = (Indexes::default(), base, 0);
        let mut scanner = Scanner::new(&folder, base, file.clone(), 0..file_bytes);
        while let Some(batch) = scanner.next().await?
            && batch.header.base_offset < offsets.end
        {
            indexes.add(base, batch.position, &batch.header, INDEX_INTERVAL_BYTES);
            (end, size_bytes) = (batch.header.last_offset() + 1, batch.end());
        }
        let mut transactions = Transactions::default();
        let overlaps = |it: &&AbortedTxn| it.first_offset < end && it.last_offset >= base;
        (aborted.iter().filter(overlaps)).for_each(|it| transactions.push_aborted(base, *it));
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
