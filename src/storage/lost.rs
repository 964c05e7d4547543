//! Offsets whose records are lost for good. They stay taken, so that no other record gets them.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use super::error::LogError;
use super::folder::{Folder, LOG, file_name, replace_file};
use super::listing::Listing;
use super::snapshot::{RESUME, Resume, seal, unseal};
use super::transactions::{Aborted, TXNINDEX};
use crate::protocol::batch::{BatchHeader, Batches, HEADER_BYTES, Marker};
use crate::protocol::{LeaderEpoch, Offset};
use crate::runtime::Disk;

pub(super) const TAIL_FILE: &str = "log-lost-tail";
const TAIL_VERSION: i16 = 1;

/// An empty batch that spans lost offsets, at most 2^31 of them. Every Kafka client passes over it,
/// as over one that compaction has emptied. Unlike those it has no timestamp.
pub fn filler(base_offset: Offset, last_offset: Offset, leader_epoch: LeaderEpoch) -> Bytes {
    let last_offset_delta = i32::try_from(last_offset - base_offset);
    let mut header = BatchHeader {
        base_offset,
        leader_epoch,
        last_offset_delta: last_offset_delta.expect("the caller splits a longer range"),
        ..BatchHeader::BLANK
    };
    header.seal(&[]);
    Bytes::copy_from_slice(&header.encode())
}

/// The batch at another offset and epoch, which its checksum does not cover.
pub(super) fn stamp(batch: &[u8], offset: Offset, epoch: LeaderEpoch) -> (BatchHeader, Bytes) {
    let mut header = BatchHeader::parse(batch).expect("it was built here, or has been parsed");
    (header.base_offset, header.leader_epoch) = (offset, epoch);
    let bytes = [&header.encode(), &batch[HEADER_BYTES..]].concat();
    (header, bytes.into())
}

/// The transaction markers that a log's other files know of. One that was lost with its batch is
/// written again, or its transaction would stay open, or end as the producer's next one does.
pub(super) struct Markers(BTreeMap<Offset, Marker>);

impl Markers {
    pub async fn on_record<D: Disk>(
        folder: &Folder<D>,
        listing: &Listing,
    ) -> Result<Self, LogError> {
        let (mut markers, mut epochs) = (BTreeMap::new(), BTreeMap::new());
        for (offset, _) in listing.of(RESUME) {
            let bytes = folder.read(&file_name(offset, RESUME)).await?;
            let resume = Resume::parse(&bytes.unwrap_or_default()).unwrap_or_default();
            // A marker in a segment that had aborts, and has lost its list of them, may be one.
            let may_be_abort = |offset: Offset| {
                let bases = listing.of(LOG).map(|(base, _)| base);
                let with_aborts = resume.aborts.iter().map(|(base, _)| *base);
                let segment = bases.chain(with_aborts.clone()).filter(|it| *it <= offset);
                segment.max().is_some_and(|segment| {
                    with_aborts.clone().any(|base| base == segment)
                        && listing.size_bytes(segment, TXNINDEX).is_none()
                })
            };
            for (&producer_id, producer) in &resume.producers.by_id {
                epochs.insert(producer_id, producer.epoch);
                markers.extend(producer.marker.map(|seen| {
                    let marker = Marker {
                        producer_id,
                        producer_epoch: producer.epoch,
                        coordinator_epoch: seen.coordinator_epoch,
                        commit: !may_be_abort(seen.offset),
                    };
                    (seen.offset, marker)
                }));
            }
        }
        for (segment, _) in listing.of(TXNINDEX) {
            let bytes = folder.read(&file_name(segment, TXNINDEX)).await?;
            let bytes = bytes.unwrap_or_default();
            for aborted in bytes.chunks(Aborted::BYTES).filter_map(Aborted::parse) {
                let marker = markers.entry(aborted.last_offset).or_insert(Marker {
                    producer_id: aborted.producer_id,
                    producer_epoch: epochs.get(&aborted.producer_id).copied().unwrap_or(0),
                    coordinator_epoch: 0,
                    commit: false,
                });
                marker.commit = false;
            }
        }
        Ok(Self(markers))
    }

    /// The batches that stand for `offsets`, each with its first offset, and still to be stamped.
    pub fn fill(&self, offsets: Range<Offset>, now_ms: i64) -> Vec<(Offset, Bytes)> {
        let (mut batches, mut next) = (Vec::new(), offsets.start);
        while next < offsets.end {
            let (batch, end) = match self.0.range(next..offsets.end).next() {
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

/// Leaves the batches for lost offsets at the log's end to its next leader epoch. Under an old epoch
/// they would pass for the records that another replica may still have there.
pub(super) async fn write_tail<D: Disk>(
    folder: &Folder<D>,
    markers: &Markers,
    offsets: Range<Offset>,
    now_ms: i64,
) -> Result<(), LogError> {
    if offsets.is_empty() {
        return folder.remove(TAIL_FILE).await;
    }
    let bytes = seal(TAIL_VERSION, |out| {
        for (offset, batch) in markers.fill(offsets, now_ms) {
            out.extend(stamp(&batch, offset, LeaderEpoch(0)).1);
        }
    });
    replace_file(&folder.disk, &folder.path(TAIL_FILE), bytes.into()).await
}

pub(super) async fn read_tail<D: Disk>(folder: &Folder<D>) -> Result<Bytes, LogError> {
    let Some(bytes) = folder.read(TAIL_FILE).await? else {
        return Ok(Bytes::new());
    };
    let batches = unseal(TAIL_VERSION, &bytes);
    let batches = batches.map_err(|error| LogError::damaged(folder.path(TAIL_FILE), 0, error))?;
    Ok(bytes.slice_ref(batches))
}

/// Where the log will end once its lost tail has been appended, or 0.
pub(super) async fn tail_end<D: Disk>(folder: &Folder<D>) -> Result<Offset, LogError> {
    let tail = read_tail(folder).await?;
    let last = Batches::new(&tail).flatten().last();
    Ok(last.map_or(Offset(0), |last| last.header.last_offset() + 1))
}
