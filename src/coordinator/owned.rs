//! Copies of request fields, for state that outlives the request. A decoded field is a slice of
//! the receive buffer, so keeping the slice would keep the whole buffer allocated.

use bytes::Bytes;
use kafka_protocol::protocol::StrBytes;

pub(crate) fn own(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

pub(super) fn own_bytes(bytes: &[u8]) -> Bytes {
    Bytes::copy_from_slice(bytes)
}
