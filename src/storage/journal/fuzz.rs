//! Fuzzes the parser of journal files.

use bytes::Bytes;

use super::frame::{self, FrameBuffer};
use crate::protocol::crc::crc32c;

const KEY: u64 = 7;
const BLOCK_BYTES: usize = 32;

/// Reads the input as a file, and as the body of a frame with a valid checksum. What that yields must
/// encode to the same bytes again. True if all of the input is records.
pub fn read_frames(input: &[u8]) -> bool {
    let raw = frame::records(Bytes::copy_from_slice(input), KEY, BLOCK_BYTES);
    assert!(raw.map(|(_, bytes)| bytes.len()).sum::<usize>() <= input.len());

    let checked = [
        &KEY.to_be_bytes()[..],
        &(input.len() as u32).to_be_bytes(),
        input,
    ]
    .concat();
    let file = [&crc32c(&checked).to_be_bytes()[..], &checked].concat();
    let mut again = FrameBuffer::new(file.len().next_multiple_of(BLOCK_BYTES));
    for (header, bytes) in frame::records(file.into(), KEY, BLOCK_BYTES) {
        again.push(&header, &[bytes]);
    }
    let body = again.seal(KEY, 1).slice(frame::FRAME_HEADER_BYTES..);
    assert!(input.starts_with(&body));
    body.len() == input.len()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let record = [&[1; 48][..], &5_u32.to_be_bytes(), b"batch"].concat();
    vec![record.repeat(2)]
}
