//! The client's single-threaded cores. They take no locks and start no threads.
//!
//! A caller owns one [`Poller`] and any number of cores. It drives each core, which reads its
//! replies and writes its requests without blocking, and then waits on the poller. The public
//! types wrap one core each, and the load generator runs many on a thread.

mod buffers;
pub(super) mod cluster;
mod connection;
mod consumer;
mod greeting;
pub(super) mod group;
mod poller;
mod producer;
mod stream;
mod topics;
pub(super) mod wire;

use std::time::Instant;

pub(crate) use consumer::ConsumerCore;
pub(super) use consumer::{NO_EPOCH, OffsetAndEpoch};
pub(crate) use group::GroupCore;
pub(crate) use poller::Poller;
pub(super) use poller::Wake;
pub(crate) use producer::{ProducerCore, Queued, Refused};
pub(crate) use topics::TopicKey;

/// Brings `due` forward to `time`.
fn no_later_than(due: &mut Option<Instant>, time: Instant) {
    *due = Some(due.map_or(time, |due| due.min(time)));
}
