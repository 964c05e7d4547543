//! The node's [`Clock`](crate::clock::Clock), as code on a shard reads it. Nothing that is stored or
//! expired may go by the bare wall clock.

use super::shard::Shard;
use crate::clock::Time;

pub fn now() -> Time {
    Shard::current().node.control.clock().now()
}

/// The time to stamp a write with. It is never too early, so nothing expires early for it.
pub fn stamp_ms() -> i64 {
    now().latest_ms
}
