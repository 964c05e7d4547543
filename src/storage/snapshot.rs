//! The two files that save a log's state at one offset, and are named after it. No I/O.
//!
//! `.snapshot` is Kafka's producer snapshot, with one batch for each producer. Recovery reads only
//! `.resume`, which adds each producer's other four batches, the leader epochs, the transactions,
//! and the position in the segment.

use bytes::{Buf, BufMut, Bytes, TryGetError};

use super::epochs::LeaderEpochCache;
use super::index::{Fingerprint, TimeEntry};
use super::producers::{
    MAX_CONSECUTIVE_SEQUENCES, Producer, Producers, REMEMBERED_BATCHES, SeenBatch, SeenMarker,
};
use super::transactions::{Transactions, TxnRole};
use crate::protocol::batch::BatchHeader;
use crate::protocol::crc::crc32c;
use crate::protocol::{LeaderEpoch, Offset, ProducerId};

pub const SNAPSHOT: &str = "snapshot";
pub const RESUME: &str = "resume";

/// Kafka defines this version, so it must not be raised here.
pub(super) const SNAPSHOT_VERSION: i16 = 1;
pub(super) const RESUME_VERSION: i16 = 2;
/// This version lacks the final section, the CRCs of the producers' batches.
const RESUME_VERSION_WITHOUT_CHECKSUMS: i16 = 1;
const NO_OFFSET: Offset = Offset(-1);
/// The size of the prefix that [`encode_checksummed`] writes: a version, and a CRC of the rest.
pub(super) const PREFIX_BYTES: usize = 6;

/// One producer in a `.snapshot` file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SnapshotEntry {
    pub producer_id: ProducerId,
    pub epoch: i16,
    pub last_sequence: i32,
    pub last_offset: Offset,
    pub offset_delta: i32,
    pub timestamp_ms: i64,
    pub coordinator_epoch: i32,
    /// -1 outside a transaction.
    pub transaction_start: Offset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SnapshotError {
    #[error("its length does not fit its contents")]
    Length,
    #[error("its version is {found}, not {expected}")]
    Version { found: i16, expected: i16 },
    #[error("it does not match its checksum")]
    Checksum,
    #[error("its offsets or leader epochs are out of order")]
    Order,
}

impl From<TryGetError> for SnapshotError {
    fn from(_: TryGetError) -> Self {
        Self::Length
    }
}

pub fn encode_checksummed(version: i16, fill: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(64);
    bytes.resize(PREFIX_BYTES, 0);
    fill(&mut bytes);
    let (mut prefix, body) = bytes.split_at_mut(PREFIX_BYTES);
    prefix.put_i16(version);
    prefix.put_u32(crc32c(body));
    bytes
}

pub fn decode_checksummed(expected: i16, mut bytes: &[u8]) -> Result<&[u8], SnapshotError> {
    match (bytes.try_get_i16()?, bytes.try_get_u32()?) {
        (found, _) if found != expected => Err(SnapshotError::Version { found, expected }),
        (_, crc) if crc != crc32c(bytes) => Err(SnapshotError::Checksum),
        _ => Ok(bytes),
    }
}

/// The producers that have written, sorted by id so that equal states give equal files and seeded
/// tests of torn files replay.
fn written(producers: &Producers) -> Vec<(ProducerId, &Producer)> {
    let all = producers.by_id.iter().map(|(id, producer)| (*id, producer));
    let mut all: Vec<_> = all.filter(|at| at.1.last_write().is_some()).collect();
    all.sort_unstable_by_key(|&(id, _)| id);
    all
}

/// The producers that have written, in the form of Kafka's snapshot.
pub(super) fn entries(producers: &Producers) -> Vec<SnapshotEntry> {
    let written = written(producers).into_iter();
    written.map(|(id, producer)| entry(id, producer)).collect()
}

pub(super) fn entry(producer_id: ProducerId, producer: &Producer) -> SnapshotEntry {
    let last = producer.batches.last();
    SnapshotEntry {
        producer_id,
        epoch: producer.epoch,
        last_sequence: last.map_or(-1, |last| last.last_sequence),
        last_offset: last.map_or(NO_OFFSET, SeenBatch::last_offset),
        offset_delta: last.map_or(0, |last| last.last_offset_delta),
        timestamp_ms: producer.last_write().map_or(-1, |(_, time_ms)| time_ms),
        coordinator_epoch: producer.coordinator_epoch(),
        transaction_start: producer.transaction_start.unwrap_or(NO_OFFSET),
    }
}

pub(super) fn encode_snapshot(producers: &Producers) -> Vec<u8> {
    encode_entries(&entries(producers))
}

pub(super) fn encode_entries(entries: &[SnapshotEntry]) -> Vec<u8> {
    encode_checksummed(SNAPSHOT_VERSION, |out| {
        out.put_u32(entries.len() as u32);
        for entry in entries {
            out.put_i64(entry.producer_id.0);
            out.put_i16(entry.epoch);
            out.put_i32(entry.last_sequence);
            out.put_i64(entry.last_offset.0);
            out.put_i32(entry.offset_delta);
            out.put_i64(entry.timestamp_ms);
            out.put_i32(entry.coordinator_epoch);
            out.put_i64(entry.transaction_start.0);
        }
    })
}

impl Producer {
    /// The state that Kafka's snapshot at `offset` has for one producer.
    pub fn from_snapshot(entry: &SnapshotEntry, offset: Offset, now_ms: i64) -> Self {
        let batch = (entry.last_offset.0 >= 0).then(|| SeenBatch {
            base_offset: entry.last_offset + -i64::from(entry.offset_delta.max(0)),
            last_offset_delta: entry.offset_delta.max(0),
            last_sequence: entry.last_sequence,
            max_timestamp_ms: entry.timestamp_ms,
            crc: None,
        });
        // The snapshot lacks the marker's offset, which only orders producers for eviction.
        let marker = (entry.coordinator_epoch >= 0).then(|| SeenMarker {
            offset: batch.map_or(offset + -1, |batch| batch.base_offset),
            coordinator_epoch: entry.coordinator_epoch,
            timestamp_ms: entry.timestamp_ms,
        });
        Self {
            epoch: entry.epoch,
            next_sequence: entry.last_sequence.wrapping_add(1) & i32::MAX,
            // Only the last batch is known. This lets a retry of an earlier one be found in the log.
            consecutive_sequences: entry.last_sequence.clamp(-1, MAX_CONSECUTIVE_SEQUENCES) + 1,
            active_ms: now_ms,
            batches: batch.into_iter().collect(),
            marker,
            transaction_start: Some(entry.transaction_start).filter(|start| start.0 >= 0),
            search: None,
        }
    }
}

/// Reads a `.snapshot` file.
pub fn parse_snapshot(bytes: &[u8]) -> Result<Vec<SnapshotEntry>, SnapshotError> {
    let mut body = decode_checksummed(SNAPSHOT_VERSION, bytes)?;
    let mut entries = Vec::new();
    for _ in 0..body.try_get_u32()? {
        entries.push(SnapshotEntry {
            producer_id: ProducerId(body.try_get_i64()?),
            epoch: body.try_get_i16()?,
            last_sequence: body.try_get_i32()?,
            last_offset: Offset(body.try_get_i64()?),
            offset_delta: body.try_get_i32()?,
            timestamp_ms: body.try_get_i64()?,
            coordinator_epoch: body.try_get_i32()?,
            transaction_start: Offset(body.try_get_i64()?),
        });
    }
    body.is_empty()
        .then_some(entries)
        .ok_or(SnapshotError::Length)
}

/// A batch boundary from which recovery can start, with the state of the segment's indexes there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct ResumePoint {
    pub offset: Offset,
    pub segment: Offset,
    pub position: u64,
    pub offsets: Fingerprint,
    pub times: Fingerprint,
    pub largest: Option<TimeEntry>,
}

impl ResumePoint {
    pub fn segment_start(base: Offset) -> Self {
        Self {
            offset: base,
            segment: base,
            ..Self::default()
        }
    }
}

/// The contents of a `.resume` file. It is written only once the log is flushed up to its point.
#[derive(Debug, Default)]
pub(super) struct Resume {
    pub point: ResumePoint,
    pub epochs: LeaderEpochCache,
    pub producers: Producers,
    /// After parsing, this lacks the open transactions (see `producers`) and the aborted ones (see
    /// `aborts`).
    pub transactions: Transactions,
    /// The fingerprint of each `.txnindex` file at this point, by its segment's base offset.
    pub aborts: Vec<(Offset, Fingerprint)>,
}

/// A `.resume` file for a log that is empty at its offset: only the producers' state.
#[derive(Clone, Default)]
pub struct ProducerState(pub(super) Bytes);

impl ProducerState {
    /// From another replica's `.resume` file. `None` unless that is valid.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (other, empty) = (Resume::parse(bytes).ok()?, Resume::default());
        let point = ResumePoint::segment_start(other.point.offset);
        let own = Resume::encode(&point, &empty.epochs, &other.producers, &empty.transactions);
        Some(Self(own.into()))
    }
}

impl Resume {
    /// Applies a batch that a scan of `segment` has found after `scanned_end`, unless the batch is
    /// from before this state's point.
    pub fn replay(
        &mut self,
        segment: Offset,
        header: &BatchHeader,
        role: TxnRole,
        scanned_end: Offset,
        now_ms: i64,
        max_producers: usize,
    ) {
        if header.base_offset < self.point.offset {
            return;
        }
        let end = scanned_end.max(self.point.offset);
        self.epochs.drop_unwritten_after(header.leader_epoch, end);
        self.epochs.begin(header.leader_epoch, header.base_offset);
        if header.has_producer_id() {
            self.producers.record(header, role, now_ms, max_producers);
            self.transactions.record(segment, header, role);
        }
    }

    pub fn encode(
        point: &ResumePoint,
        epochs: &LeaderEpochCache,
        producers: &Producers,
        transactions: &Transactions,
    ) -> Vec<u8> {
        encode_checksummed(RESUME_VERSION, |out| {
            out.put_i64(point.offset.0);
            out.put_i64(point.segment.0);
            out.put_u64(point.position);
            for fingerprint in [point.offsets, point.times] {
                out.put_u32(fingerprint.entries);
                out.put_u32(fingerprint.crc);
            }
            out.put_i64(point.largest.map_or(-1, |largest| largest.timestamp_ms));
            out.put_u32(point.largest.map_or(0, |largest| largest.relative_offset));
            out.put_u32(epochs.starts.len() as u32);
            for (epoch, offset) in &epochs.starts {
                out.put_i32(epoch.0);
                out.put_i64(offset.0);
            }
            let written = written(producers);
            out.put_u32(written.len() as u32);
            for (id, producer) in &written {
                out.put_i64(id.0);
                out.put_i16(producer.epoch);
                out.put_i32(producer.next_sequence);
                out.put_i32(producer.consecutive_sequences);
                out.put_i64(producer.active_ms);
                out.put_u8(producer.batches.len() as u8);
                for batch in &producer.batches {
                    out.put_i64(batch.base_offset.0);
                    out.put_i32(batch.last_offset_delta);
                    out.put_i32(batch.last_sequence);
                    out.put_i64(batch.max_timestamp_ms);
                }
                out.put_i64(producer.transaction_start.unwrap_or(NO_OFFSET).0);
                out.put_u8(producer.marker.is_some().into());
                if let Some(marker) = producer.marker {
                    out.put_i64(marker.offset.0);
                    out.put_i32(marker.coordinator_epoch);
                    out.put_i64(marker.timestamp_ms);
                }
            }
            out.put_u32(transactions.unreplicated.len() as u32);
            for offsets in &transactions.unreplicated {
                out.put_i64(offsets.start.0);
                out.put_i64(offsets.end.0);
            }
            out.put_u32(transactions.aborted.len() as u32);
            for index in &transactions.aborted {
                out.put_i64(index.segment.0);
                out.put_u32(index.fingerprint().entries);
                out.put_u32(index.fingerprint().crc);
            }
            for batch in written.iter().flat_map(|(_, producer)| &producer.batches) {
                out.put_u8(batch.crc.is_some().into());
                out.put_u32(batch.crc.unwrap_or(0));
            }
        })
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, SnapshotError> {
        let has_checksums = !bytes.starts_with(&RESUME_VERSION_WITHOUT_CHECKSUMS.to_be_bytes());
        let mut body = match has_checksums {
            true => decode_checksummed(RESUME_VERSION, bytes)?,
            false => decode_checksummed(RESUME_VERSION_WITHOUT_CHECKSUMS, bytes)?,
        };
        let mut resume = Self::default();
        let point = &mut resume.point;
        point.offset = Offset(body.try_get_i64()?);
        point.segment = Offset(body.try_get_i64()?);
        point.position = body.try_get_u64()?;
        for fingerprint in [&mut point.offsets, &mut point.times] {
            fingerprint.entries = body.try_get_u32()?;
            fingerprint.crc = body.try_get_u32()?;
        }
        let largest = TimeEntry {
            timestamp_ms: body.try_get_i64()?,
            relative_offset: body.try_get_u32()?,
        };
        point.largest = (largest.timestamp_ms >= 0).then_some(largest);
        for _ in 0..body.try_get_u32()? {
            let start = (
                LeaderEpoch(body.try_get_i32()?),
                Offset(body.try_get_i64()?),
            );
            resume.epochs.starts.push(start);
        }
        if resume.point.segment > resume.point.offset || !resume.epochs.is_ascending() {
            return Err(SnapshotError::Order);
        }
        let mut producers = Vec::new();
        for _ in 0..body.try_get_u32()? {
            producers.push((ProducerId(body.try_get_i64()?), parse_producer(&mut body)?));
        }
        for _ in 0..body.try_get_u32()? {
            let offsets = Offset(body.try_get_i64()?)..Offset(body.try_get_i64()?);
            resume.transactions.unreplicated.push_back(offsets);
        }
        for _ in 0..body.try_get_u32()? {
            let segment = Offset(body.try_get_i64()?);
            let (entries, crc) = (body.try_get_u32()?, body.try_get_u32()?);
            resume.aborts.push((segment, Fingerprint { entries, crc }));
        }
        if has_checksums {
            for batch in producers.iter_mut().flat_map(|(_, it)| &mut it.batches) {
                batch.crc = (body.try_get_u8()? != 0).then_some(body.try_get_u32()?);
            }
        }
        resume.producers.by_id.extend(producers);
        body.is_empty()
            .then_some(resume)
            .ok_or(SnapshotError::Length)
    }
}

fn parse_producer(body: &mut &[u8]) -> Result<Producer, SnapshotError> {
    let mut producer = Producer {
        epoch: body.try_get_i16()?,
        next_sequence: body.try_get_i32()?,
        consecutive_sequences: body.try_get_i32()?,
        active_ms: body.try_get_i64()?,
        batches: Default::default(),
        marker: None,
        transaction_start: None,
        search: None,
    };
    let count = usize::from(body.try_get_u8()?);
    if count > REMEMBERED_BATCHES {
        return Err(SnapshotError::Length);
    }
    for _ in 0..count {
        producer.batches.push(SeenBatch {
            base_offset: Offset(body.try_get_i64()?),
            last_offset_delta: body.try_get_i32()?,
            last_sequence: body.try_get_i32()?,
            max_timestamp_ms: body.try_get_i64()?,
            crc: None,
        });
    }
    producer.transaction_start = Some(Offset(body.try_get_i64()?)).filter(|at| *at != NO_OFFSET);
    if body.try_get_u8()? != 0 {
        producer.marker = Some(SeenMarker {
            offset: Offset(body.try_get_i64()?),
            coordinator_epoch: body.try_get_i32()?,
            timestamp_ms: body.try_get_i64()?,
        });
    }
    Ok(producer)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::transactions::{AbortIndex, AbortedTxn};

    fn kept(name: &str) -> Vec<u8> {
        let root = env!("CARGO_MANIFEST_DIR");
        std::fs::read(format!("{root}/tests/formats/1/t-0/{name}")).unwrap()
    }

    /// Recovery skips a `.resume` file that it cannot parse, so opening an old data directory would
    /// not catch a break in this format.
    #[test]
    fn the_resume_file_of_format_1_is_read_and_written_with_checksums_added() {
        let bytes = kept("00000000000000000005.resume");
        let mut resume = Resume::parse(&bytes).unwrap();
        let point = resume.point;
        assert_eq!(
            (point.offset.0, point.segment.0, point.position),
            (5, 0, 380)
        );
        assert_eq!(resume.epochs.starts, [(LeaderEpoch(0), Offset(0))]);

        let producers = written(&resume.producers).into_iter().map(|(id, it)| {
            let batches = Vec::from_iter(it.batches.iter().map(|batch| batch.base_offset.0));
            let marker = it.marker.map(|marker| marker.offset.0);
            let open_since = it.transaction_start.map(|start| start.0);
            (
                id.0,
                it.epoch,
                it.next_sequence,
                batches,
                marker,
                open_since,
            )
        });
        let committed = (0, 0, 1, vec![0], Some(1), None);
        let aborted = (1, 1, 0, vec![], Some(3), None);
        let open = (2, 0, 1, vec![4], None, Some(4));
        assert_eq!(Vec::from_iter(producers), [committed, aborted, open]);

        let [(segment @ Offset(0), fingerprint)] = resume.aborts[..] else {
            panic!("{:?}", resume.aborts);
        };
        let file = kept("00000000000000000000.txnindex");
        let index = AbortIndex::from_prefix(segment, &file, fingerprint).unwrap();
        let entry = AbortedTxn {
            producer_id: ProducerId(1),
            first_offset: Offset(2),
            last_offset: Offset(3),
            last_stable_offset: Offset(4),
        };
        assert_eq!(index.entries, [entry]);

        resume.transactions.aborted.push_back(index);
        let open = resume.producers.by_id.get_mut(&ProducerId(2)).unwrap();
        assert_eq!(open.batches[0].crc.replace(0x0a0b_0c0d), None);
        let (producers, transactions) = (&resume.producers, &resume.transactions);
        let encoded = Resume::encode(&point, &resume.epochs, producers, transactions);
        let checksums = [0, 0, 0, 0, 0, 1, 0x0a, 0x0b, 0x0c, 0x0d];
        let body = [&bytes[PREFIX_BYTES..], &checksums].concat();
        assert_eq!(decode_checksummed(2, &encoded), Ok(&body[..]));
        let parsed = Resume::parse(&encoded).unwrap();
        assert_eq!(parsed.producers.by_id, producers.by_id);
        assert_eq!(
            encode_snapshot(producers),
            kept("00000000000000000005.snapshot")
        );
    }

    #[test]
    fn a_file_of_another_version_is_refused() {
        let bytes = encode_checksummed(2, |out| out.push(7));
        assert_eq!(decode_checksummed(2, &bytes), Ok(&[7][..]));
        let refusal = decode_checksummed(1, &bytes).unwrap_err();
        assert_eq!(refusal.to_string(), "its version is 2, not 1");
    }
}
