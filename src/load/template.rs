//! A full batch that is encoded and compressed once, and then only stamped for each use.
//!
//! It is built with stamps that no codec can shorten, so each is found unchanged among the encoded
//! bytes and can be overwritten there. Where that fails, as under gzip, there is no template.

use bytes::Bytes;

use super::stamp::STAMP_BYTES;
use crate::protocol::batch::{BatchBuilder, BatchHeader, Compression, HEADER_BYTES};
use crate::protocol::codec::decompress;

pub(super) type StampBytes = [u8; STAMP_BYTES];

/// A codec may find a match in random bytes by chance.
const ATTEMPTS: usize = 8;

#[derive(Clone)]
pub(super) struct BatchTemplate {
    header: BatchHeader,
    batch: Bytes,
    /// Where each record's stamp is in `batch`.
    positions: Vec<usize>,
    pub plain_bytes: usize,
}

impl BatchTemplate {
    /// Each value starts with room for its stamp.
    pub fn new(codec: Compression, values: &[&[u8]]) -> Option<Self> {
        let build = |codec, stamps: &[StampBytes]| {
            let mut builder = BatchBuilder::new(codec);
            for (stamp, value) in stamps.iter().zip(values) {
                let value = [stamp, &value[STAMP_BYTES..]].concat();
                builder.push(0, None, Some(&value), &[]);
            }
            builder.finish()
        };
        // With its index at both ends, no match with a nearby record reaches into a stamp.
        let random = |index: usize| {
            let mut stamp = [(index + 1) as u8; STAMP_BYTES];
            fastrand::fill(&mut stamp[1..STAMP_BYTES - 1]);
            stamp
        };
        (0..ATTEMPTS).find_map(|_| {
            let markers = Vec::from_iter((0..values.len()).map(random));
            let (batch, mut from) = (build(codec, &markers), HEADER_BYTES);
            let find = |marker: &StampBytes| {
                from += memchr::memmem::find(&batch[from..], marker)?;
                Some(from)
            };
            let others = Vec::from_iter(markers.iter().map(|it| it.map(|byte| !byte)));
            let plain = build(Compression::None, &others);
            let template = Self {
                header: BatchHeader::parse(&batch).ok()?,
                positions: markers.iter().map(find).collect::<Option<_>>()?,
                batch,
                plain_bytes: plain.len(),
            };
            let stamped = template
                .stamp(Vec::new(), 0, |index| others[index])
                .finish();
            let mut records = Vec::new();
            decompress(codec, &stamped[HEADER_BYTES..], &mut records).ok()?;
            (records == plain[HEADER_BYTES..]).then_some(template)
        })
    }

    /// A copy in `buffer`, with a stamp for each index.
    pub fn stamp(
        &self,
        mut buffer: Vec<u8>,
        timestamp_ms: i64,
        stamp_of: impl Fn(usize) -> StampBytes,
    ) -> BatchBuilder {
        buffer.clear();
        buffer.extend_from_slice(&self.batch);
        for (index, &position) in self.positions.iter().enumerate() {
            buffer[position..position + STAMP_BYTES].copy_from_slice(&stamp_of(index));
        }
        let mut header = self.header;
        (header.base_timestamp_ms, header.max_timestamp_ms) = (timestamp_ms, timestamp_ms);
        BatchBuilder::encoded(header, buffer)
    }
}
