//! Offsets whose records are lost for good. They stay taken, so that no other record gets them.

use bytes::Bytes;

use crate::protocol::batch::BatchHeader;
use crate::protocol::{LeaderEpoch, Offset};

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
