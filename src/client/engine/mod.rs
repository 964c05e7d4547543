//! The client's single-threaded engines. They take no locks and start no threads.
//!
//! A caller owns one [`Poller`] and any number of engines. It drives each engine, which reads its
//! responses and writes its requests without blocking, and then waits on the poller. Each public
//! type wraps one engine, and the load generator runs many on a thread.

mod buffers;
pub(super) mod cluster;
mod connection;
mod consumer;
mod coordinator;
pub(super) mod group;
mod handshake;
mod open_batch;
mod poller;
mod producer;
pub(super) mod share;
mod stream;
mod topics;
pub(super) mod wire;

use std::time::Instant;

pub(crate) use consumer::ConsumerEngine;
pub(super) use consumer::OffsetAndEpoch;
pub(crate) use group::GroupEngine;
pub(crate) use poller::Poller;
pub(super) use poller::PollerWaker;
pub(super) use producer::GroupOffsets;
pub(crate) use producer::{ProducerEngine, QueuedRecord, SendError};
pub(crate) use share::ShareEngine;
pub(crate) use topics::TopicKey;

/// Brings `due` forward to `time`.
fn no_later_than(due: &mut Option<Instant>, time: Instant) {
    *due = Some(due.map_or(time, |due| due.min(time)));
}
