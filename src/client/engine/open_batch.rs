//! A fetched batch whose records are handed to the caller one at a time, without a copy.

use bytes::Bytes;

use crate::protocol::batch::{BatchError, BatchHeader, Compression, HEADER_BYTES, Records};

/// A batch that has passed its checksum. If it was compressed, its records are in a scratch buffer
/// that the reader keeps.
pub(super) struct OpenBatch {
    /// `record_count` counts the records left.
    pub header: BatchHeader,
    /// The records, unless they were compressed.
    pub stored: Option<Bytes>,
    pub unread_bytes: usize,
}

impl OpenBatch {
    /// `bytes` starts with the batch.
    pub fn new(
        header: BatchHeader,
        bytes: &Bytes,
        unread_bytes: usize,
    ) -> Result<Self, BatchError> {
        let stored = (header.compression()? == Compression::None)
            .then(|| bytes.slice(HEADER_BYTES..header.size_bytes()));
        Ok(Self {
            header,
            stored,
            unread_bytes,
        })
    }

    /// The records left. It takes the fields singly, so that the records borrow only `stored`.
    pub fn records<'a>(
        header: BatchHeader,
        stored: &'a Option<Bytes>,
        scratch: &'a [u8],
        unread_bytes: usize,
    ) -> Records<'a> {
        let plain = stored.as_deref().unwrap_or(scratch);
        Records::new(header, &plain[plain.len() - unread_bytes..])
    }
}
