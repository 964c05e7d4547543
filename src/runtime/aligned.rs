//! Memory for direct I/O.

use bytes::{Buf, BytesMut};

/// The alignment of memory, positions and lengths that satisfies direct I/O on common devices.
pub(super) const DIRECT_ALIGN_BYTES: usize = 4096;

/// An empty buffer that suits direct I/O for as long as it holds at most `capacity` bytes.
pub fn aligned_buffer(capacity: usize) -> BytesMut {
    let mut buffer = BytesMut::with_capacity(capacity + DIRECT_ALIGN_BYTES);
    let padding = buffer.as_ptr().addr().wrapping_neg() % DIRECT_ALIGN_BYTES;
    buffer.resize(padding, 0);
    buffer.advance(padding);
    buffer
}
