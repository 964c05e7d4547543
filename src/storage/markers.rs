//! Chooses the transaction markers that a repair writes at lost offsets. A transaction that has
//! lost its marker would stay open forever, or take the outcome of its producer's next transaction.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use bytes::Bytes;

use super::error::LogError;
use super::folder::{Folder, LOG, file_name};
use super::listing::Listing;
use super::lost::filler;
use super::snapshot::{RESUME, Resume};
use super::transactions::{AbortIndex, AbortedTxn, TXNINDEX};
use crate::protocol::batch::{Batch, BatchHeader, Marker};
use crate::protocol::{LeaderEpoch, Offset, ProducerId};
use crate::runtime::Disk;

/// An upper bound on the size of a marker's batch.
const MARKER_BYTES: usize = 128;

/// A transaction that may have lost its marker, and whose outcome no file records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InDoubtTransaction {
    producer_id: ProducerId,
    first_offset: Offset,
    /// The outcome that the repair gives it. `None` if the producer's next marker decides.
    commit: Option<bool>,
}

impl fmt::Display for InDoubtTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (id, first) = (self.producer_id.0, self.first_offset);
        let outcome = match self.commit {
            Some(true) => "it is committed",
            Some(false) => "it is aborted, which hides its records from read_committed",
            None => "it ends with that producer's next marker",
        };
        write!(
            f,
            "the transaction of producer {id} from offset {first} may have lost its marker: {outcome}"
        )
    }
}

/// A transaction whose marker the scan has not reached.
struct OpenTransaction {
    first_offset: Offset,
    epoch: i16,
    /// The lost offsets that may have held its marker.
    doubt: Option<Range<Offset>>,
}

/// The markers to restore. It must be given the log's good batches and lost ranges in offset order.
#[derive(Default)]
pub(super) struct RepairMarkers {
    by_offset: BTreeMap<Offset, Marker>,
    /// The first offset of each aborted transaction, by its producer and its marker's offset.
    aborted: BTreeMap<(ProducerId, Offset), Offset>,
    /// The newest `.resume` file, if all the `.txnindex` files that it lists are intact.
    resume: Option<Resume>,
    open: BTreeMap<ProducerId, OpenTransaction>,
    commits_in_doubt: bool,
    pub in_doubt: Vec<InDoubtTransaction>,
}

impl RepairMarkers {
    /// Loads the markers that the `.resume` and `.txnindex` files record. Segments from
    /// `aborts_from` on are expected to have their `.txnindex` files.
    pub async fn load<D: Disk>(
        folder: &Folder<D>,
        listing: &Listing,
        aborts_from: Offset,
        commits_in_doubt: bool,
    ) -> Result<Self, LogError> {
        let mut markers = Self {
            commits_in_doubt,
            ..Self::default()
        };
        let mut epochs = BTreeMap::new();
        for (offset, _) in listing.of(RESUME) {
            let bytes = folder.read(&file_name(offset, RESUME)).await?;
            let Ok(resume) = Resume::parse(&bytes.unwrap_or_default()) else {
                continue;
            };
            for (&producer_id, producer) in &resume.producers.by_id {
                epochs.insert(producer_id, producer.epoch);
                markers.by_offset.extend(producer.marker.map(|seen| {
                    let marker = Marker {
                        producer_id,
                        producer_epoch: producer.epoch,
                        coordinator_epoch: seen.coordinator_epoch,
                        commit: !may_be_abort(seen.offset, &resume, listing),
                        bumps_epoch: false,
                    };
                    (seen.offset, marker)
                }));
            }
            markers.resume = Some(resume);
        }
        let listed = markers.resume.iter().flat_map(|resume| &resume.aborts);
        let listed = listed.filter(|(segment, _)| *segment >= aborts_from);
        let mut unseen: BTreeMap<_, _> = listed.copied().collect();
        for (segment, _) in listing.of(TXNINDEX) {
            let bytes = folder.read(&file_name(segment, TXNINDEX)).await?;
            let bytes = bytes.unwrap_or_default();
            let is_whole = |sum: &_| AbortIndex::from_prefix(segment, &bytes, *sum).is_some();
            if unseen.get(&segment).is_some_and(is_whole) {
                unseen.remove(&segment);
            }
            for aborted in bytes
                .chunks(AbortedTxn::BYTES)
                .filter_map(AbortedTxn::parse)
            {
                let (producer_id, offset) = (aborted.producer_id, aborted.last_offset);
                (markers.aborted).insert((producer_id, offset), aborted.first_offset);
                let marker = markers.by_offset.entry(offset).or_insert(Marker {
                    producer_id,
                    producer_epoch: epochs.get(&producer_id).copied().unwrap_or(0),
                    coordinator_epoch: 0,
                    commit: false,
                    bumps_epoch: false,
                });
                marker.commit = false;
            }
        }
        markers.resume.take_if(|_| !unseen.is_empty());
        Ok(markers)
    }

    pub fn note_batch(&mut self, header: &BatchHeader) {
        let (id, epoch) = (header.producer_id, header.producer_epoch);
        if header.is_control() {
            self.open.remove(&id);
        } else if header.is_transactional() && header.record_count > 0 {
            if self.open.get(&id).is_some_and(|open| open.doubt.is_some())
                && let Some(earlier) = self.open.remove(&id)
            {
                // Under the same producer epoch, this batch may continue the earlier transaction.
                self.resolve(id, &earlier, earlier.epoch < epoch);
            }
            self.open.entry(id).or_insert(OpenTransaction {
                first_offset: header.base_offset,
                epoch,
                doubt: None,
            });
        }
    }

    /// Handles a range of lost offsets that may have held markers.
    pub fn note_loss(&mut self, lost: &Range<Offset>) {
        for (id, mut open) in std::mem::take(&mut self.open) {
            let first = open.first_offset;
            let mut aborts = self.aborted.range((id, first)..=(id, Offset(i64::MAX)));
            let abort = aborts.next().filter(|(_, start)| **start <= first);
            let mut on_record = self.by_offset.range(lost.clone()).map(|it| it.1);
            let next_marker = on_record.find(|marker| marker.producer_id == id);
            let resume = (self.resume.as_ref()).filter(|it| it.point.offset >= lost.end);
            let has_ended = match (abort, resume) {
                (Some(((_, marker), _)), _) => *marker < lost.end,
                _ if next_marker.is_some_and(|marker| marker.commit) => true,
                (None, Some(resume)) => {
                    let producer = resume.producers.by_id.get(&id);
                    let open_since = producer.and_then(|it| it.transaction_start);
                    open_since.is_none_or(|it| it > first) && self.place(id, &open, lost, true)
                }
                (None, None) => {
                    open.doubt.get_or_insert(lost.clone());
                    false
                }
            };
            if !has_ended {
                self.open.insert(id, open);
            }
        }
    }

    /// Resolves the transactions that are still in doubt. Call after the log's last batch.
    pub fn finish(&mut self) {
        for (id, open) in std::mem::take(&mut self.open) {
            self.resolve(id, &open, true);
        }
    }

    fn resolve(&mut self, producer_id: ProducerId, open: &OpenTransaction, needs_marker: bool) {
        let Some(lost) = &open.doubt else {
            return;
        };
        let commit = self.commits_in_doubt;
        let is_placed = needs_marker && self.place(producer_id, open, lost, commit);
        self.in_doubt.push(InDoubtTransaction {
            producer_id,
            first_offset: open.first_offset,
            commit: is_placed.then_some(commit),
        });
    }

    /// Puts a marker at the first free offset in `lost`. Returns false if there is none.
    fn place(
        &mut self,
        id: ProducerId,
        open: &OpenTransaction,
        lost: &Range<Offset>,
        commit: bool,
    ) -> bool {
        let mut offsets = (lost.start.0..lost.end.0).map(Offset);
        let free = offsets.find(|offset| !self.by_offset.contains_key(offset));
        let marker = Marker {
            producer_id: id,
            producer_epoch: open.epoch,
            coordinator_epoch: 0,
            commit,
            bumps_epoch: false,
        };
        self.by_offset.extend(free.map(|offset| (offset, marker)));
        free.is_some()
    }

    /// The markers and fillers that replace `offsets`, each with its base offset. The caller writes
    /// that offset and the leader epoch into each batch.
    pub fn fill(&self, offsets: Range<Offset>, now_ms: i64) -> Vec<(Offset, Bytes)> {
        let (mut batches, mut next) = (Vec::new(), offsets.start);
        while next < offsets.end {
            let (batch, end) = match self.by_offset.range(next..offsets.end).next() {
                Some((&at, marker)) if at == next => {
                    let batch = marker.to_batch(now_ms);
                    let bytes = [&batch.header.encode(), &batch.records[..]].concat();
                    (bytes.into(), next + 1)
                }
                later => {
                    let end = later.map_or(offsets.end, |(at, _)| *at);
                    let end = end.min(next + i32::MAX.into());
                    (filler(next, end + -1, LeaderEpoch(0)), end)
                }
            };
            batches.push((std::mem::replace(&mut next, end), batch));
        }
        batches
    }
}

/// Whether the marker at `offset` is in a segment that had aborts and has lost its `.txnindex`.
fn may_be_abort(offset: Offset, resume: &Resume, listing: &Listing) -> bool {
    let with_aborts = || resume.aborts.iter().map(|(base, _)| *base);
    let bases = listing.of(LOG).map(|(base, _)| base).chain(with_aborts());
    let segment = bases.filter(|base| *base <= offset).max();
    segment.is_some_and(|segment| {
        with_aborts().any(|base| base == segment) && listing.size_bytes(segment, TXNINDEX).is_none()
    })
}

/// Corrects a single flipped bit in the marker at the start of `bytes`. In so few bytes, CRC-32C
/// identifies the bit.
pub(super) fn unflipped_marker(bytes: &[u8]) -> Option<Vec<u8>> {
    let start = &bytes[..bytes.len().min(MARKER_BYTES)];
    (0..start.len() * 8).find_map(|bit| {
        let mut candidate = start.to_vec();
        candidate[bit / 8] ^= 1 << (bit % 8);
        let batch = Batch::parse(&candidate).ok()?;
        Marker::read(&batch).filter(|_| batch.verify_checksum().is_ok())?;
        Some(batch.bytes().to_vec())
    })
}
