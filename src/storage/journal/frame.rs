//! The bytes of a journal file: frames of records. `docs/journal.md` has the layout. No I/O.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use uuid::Uuid;

use crate::protocol::crc::crc32c;
use crate::protocol::{Offset, PartitionId, TopicId};
use crate::runtime::aligned_buffer;

const CRC_BYTES: usize = 4;
pub const FRAME_HEADER_BYTES: usize = 16;
const RECORD_HEADER_BYTES: usize = 52;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordHeader {
    pub marker_id: u64,
    pub partition: PartitionId,
    /// The segment's base offset, and where in its file the record's bytes belong.
    pub segment: Offset,
    pub position: u32,
    /// Once this record is on disk, so is all of the log below this offset.
    pub durable_end: Offset,
}

/// A frame that is being filled. It never reallocates, so it stays aligned for direct I/O.
pub struct FrameBuffer {
    bytes: BytesMut,
    max_bytes: usize,
}

impl FrameBuffer {
    pub fn new(max_bytes: usize) -> Self {
        Self::start(aligned_buffer(max_bytes), max_bytes)
    }

    /// Takes over the memory of a sealed frame, unless something else still refers to it.
    pub fn reuse(sealed: Bytes, max_bytes: usize) -> Option<Self> {
        Some(Self::start(sealed.try_into_mut().ok()?, max_bytes))
    }

    fn start(mut bytes: BytesMut, max_bytes: usize) -> Self {
        assert!(bytes.capacity() >= max_bytes, "a frame's buffer has shrunk");
        bytes.resize(FRAME_HEADER_BYTES, 0);
        Self { bytes, max_bytes }
    }

    pub fn has_room_for(&self, size_bytes: usize) -> bool {
        self.bytes.len() + RECORD_HEADER_BYTES + size_bytes <= self.max_bytes
    }

    pub fn push(&mut self, header: &RecordHeader, parts: &[Bytes]) {
        let size_bytes = parts.iter().map(Bytes::len).sum();
        assert!(
            self.has_room_for(size_bytes),
            "a record overflows its frame"
        );
        let mut encoded = [0; RECORD_HEADER_BYTES];
        let mut out = &mut encoded[..];
        out.put_u64(header.marker_id);
        out.put_u128(header.partition.topic.0.as_u128());
        out.put_i32(header.partition.index);
        out.put_i64(header.segment.0);
        out.put_u32(header.position);
        out.put_i64(header.durable_end.0);
        out.put_u32(size_bytes as u32);
        self.bytes.extend_from_slice(&encoded);
        (parts.iter()).for_each(|part| self.bytes.extend_from_slice(part));
    }

    /// Fills in the frame's header, and pads it to whole blocks.
    pub fn seal(self, key: u64, block_bytes: usize) -> Bytes {
        let mut bytes = self.bytes;
        let length = bytes.len();
        let mut header = &mut bytes[CRC_BYTES..];
        header.put_u64(key);
        header.put_u32((length - FRAME_HEADER_BYTES) as u32);
        let crc = crc32c(&bytes[CRC_BYTES..]);
        (&mut bytes[..]).put_u32(crc);
        bytes.resize(length.next_multiple_of(block_bytes), 0);
        bytes.freeze()
    }
}

/// The records of every whole frame in a file. A torn, damaged or partly overwritten frame is
/// skipped, and the search goes on at the next block.
pub fn records(
    mut file: Bytes,
    key: u64,
    block_bytes: usize,
) -> impl Iterator<Item = (RecordHeader, Bytes)> {
    let mut body = Bytes::new();
    std::iter::from_fn(move || {
        loop {
            if let Some(record) = take_record(&mut body) {
                return Some(record);
            }
            if file.is_empty() {
                return None;
            }
            body = frame_body(&file, key).unwrap_or_default();
            let frame_bytes = (FRAME_HEADER_BYTES + body.len()).next_multiple_of(block_bytes);
            file.advance(frame_bytes.min(file.len()));
        }
    })
}

fn frame_body(file: &Bytes, key: u64) -> Option<Bytes> {
    let mut header = file.get(..FRAME_HEADER_BYTES)?;
    let (crc, found_key) = (header.get_u32(), header.get_u64());
    let end = FRAME_HEADER_BYTES + header.get_u32() as usize;
    let is_whole = found_key == key && crc32c(file.get(CRC_BYTES..end)?) == crc;
    is_whole.then(|| file.slice(FRAME_HEADER_BYTES..end))
}

fn take_record(body: &mut Bytes) -> Option<(RecordHeader, Bytes)> {
    let mut fields = body.get(..RECORD_HEADER_BYTES)?;
    let header = RecordHeader {
        marker_id: fields.get_u64(),
        partition: PartitionId {
            topic: TopicId(Uuid::from_u128(fields.get_u128())),
            index: fields.get_i32(),
        },
        segment: Offset(fields.get_i64()),
        position: fields.get_u32(),
        durable_end: Offset(fields.get_i64()),
    };
    let end = RECORD_HEADER_BYTES + fields.get_u32() as usize;
    let record = (end <= body.len()).then(|| body.split_to(end))?;
    Some((header, record.slice(RECORD_HEADER_BYTES..)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: u64 = 0x1122_3344_5566_7788;
    const BLOCK_BYTES: usize = 32;

    fn header(position: u32) -> RecordHeader {
        RecordHeader {
            marker_id: 0xab,
            partition: PartitionId {
                topic: TopicId(Uuid::from_u128(7)),
                index: 3,
            },
            segment: Offset(0x100),
            position,
            durable_end: Offset(0x105),
        }
    }

    fn frame(key: u64, position: u32, payload: &[u8]) -> Bytes {
        let mut buffer = FrameBuffer::new(1024);
        buffer.push(&header(position), &[Bytes::copy_from_slice(payload)]);
        buffer.seal(key, BLOCK_BYTES)
    }

    fn positions(file: Vec<u8>) -> Vec<u32> {
        Vec::from_iter(records(file.into(), KEY, BLOCK_BYTES).map(|(header, _)| header.position))
    }

    /// If this fails, existing journals no longer replay. Fix the code, never the bytes.
    #[test]
    fn a_frame_keeps_its_bytes() {
        let bytes = frame(KEY, 0x44, b"batch");
        let fields = "f36c99fe 1122334455667788 00000039 \
                      00000000000000ab 00000000000000000000000000000007 00000003 \
                      0000000000000100 00000044 0000000000000105 00000005 6261746368";
        let padded = fields.replace(' ', "") + &"00".repeat(23);
        assert_eq!(format!("{bytes:x}"), padded);
        let read = Vec::from_iter(records(bytes, KEY, BLOCK_BYTES));
        assert_eq!(read, [(header(0x44), Bytes::from("batch"))]);
    }

    #[test]
    fn any_changed_bit_costs_its_own_frame_and_no_other() {
        let file = [1, 2, 3].map(|at| frame(KEY, at, &[9; 28])).concat();
        assert_eq!(positions(file.clone()), [1, 2, 3]);
        for bit in 96 * 8..192 * 8 {
            let mut damaged = file.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(positions(damaged), [1, 3], "bit {bit}");
        }
    }

    #[test]
    fn a_frame_inside_a_clients_record_is_not_replayed() {
        let forged = [&[0; 28], &frame(KEY + 1, 666, b"forged")[..]].concat();
        let mut file = frame(KEY, 1, &forged).to_vec();
        // The file is reused, and a shorter frame leaves the forged one exposed at a block boundary.
        file[..96].copy_from_slice(&frame(KEY, 2, b"new"));
        assert_eq!(positions(file), [2]);
    }

    #[test]
    fn a_reused_buffer_stays_where_it_is() {
        let sealed = frame(KEY, 1, b"first");
        let address = sealed.as_ptr();
        drop(sealed.clone());
        let mut buffer = FrameBuffer::reuse(sealed, 1024).unwrap();
        buffer.push(&header(2), &[vec![5; 1024 - 68].into()]);
        let sealed = buffer.seal(KEY, BLOCK_BYTES);
        assert_eq!(sealed.as_ptr(), address);
        assert_eq!(positions(sealed.to_vec()), [2]);
    }
}
