//! Consumer groups and committed offsets. No I/O.
//!
//! A [`Coordinator`] is the state machine of one partition of `__consumer_offsets`. Requests, the
//! time and the outcomes of writes go in. Records to append and the next deadline come out, and
//! each request that may have to wait is answered through the [`Reply`] that came with it.

mod classic;
mod consumer;
mod coordinator;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod lag;
mod offsets;
pub mod record;
mod settings;
#[cfg(test)]
mod tests;
mod writes;

use bytes::Bytes;
use kafka_protocol::protocol::StrBytes;
use tokio::sync::oneshot;

use crate::metadata::ClusterImage;
use crate::protocol::{ErrorCode, TopicId};
use crate::security::acl::Acls;

pub use classic::Join;
pub use consumer::Beat;
#[cfg(feature = "unstable-internals")]
pub use coordinator::Ticket;
pub use coordinator::{Coordinator, Request};
pub use lag::lag_of;
pub use offsets::{Fetch, commit_response, no_offset, uncommitted};
pub use settings::Settings;
pub(crate) use writes::error_for_client;
pub use writes::{Batch, Producer};

/// Where the answer to one request goes. A coordinator answers each exactly once; only dropping
/// the coordinator closes one unanswered.
pub type Reply<T> = oneshot::Sender<Result<T, ErrorCode>>;

/// What the coordinator needs to know of the cluster's topics.
pub trait Topics {
    /// The id and the partition count of the topic that bears `name` now.
    fn find(&self, name: &str) -> Option<(TopicId, usize)>;

    fn name_of(&self, id: TopicId) -> Option<&str>;

    /// Each topic's name, with what `find` gives for it.
    fn all(&self) -> Box<dyn Iterator<Item = (&str, (TopicId, usize))> + '_>;

    /// `None` if there is no authorizer.
    fn acls_in_force(&self) -> Option<&Acls> {
        None
    }
}

impl Topics for ClusterImage {
    fn find(&self, name: &str) -> Option<(TopicId, usize)> {
        let topic = self.topic(name)?;
        Some((topic.id, topic.partitions.len()))
    }

    fn name_of(&self, id: TopicId) -> Option<&str> {
        Some(&self.topic_by_id(id)?.name)
    }

    fn all(&self) -> Box<dyn Iterator<Item = (&str, (TopicId, usize))> + '_> {
        Box::new((self.topics()).map(|topic| (&*topic.name, (topic.id, topic.partitions.len()))))
    }

    fn acls_in_force(&self) -> Option<&Acls> {
        self.local().has_authorizer().then(|| self.acls())
    }
}

/// The world at the moment of an event.
#[derive(Clone, Copy)]
pub struct Now<'a> {
    /// Calendar time, for what is stored.
    pub wall_ms: i64,
    /// Calendar time, for the age of what is stored. It is earlier while the clock is in doubt.
    pub expiry_ms: i64,
    /// Time that never jumps, for time-outs: setting the clock must not end every session.
    pub steady_ms: i64,
    pub topics: &'a dyn Topics,
}

/// The partition of `__consumer_offsets` that holds `group`, by Kafka's rule: Java's string hash
/// without its sign.
pub fn partition_of(group: &str, partitions: usize) -> i32 {
    let hash = group.encode_utf16().fold(0i32, |hash, unit| {
        hash.wrapping_mul(31).wrapping_add(i32::from(unit))
    });
    (hash.checked_abs().unwrap_or(0) as usize % partitions.max(1)) as i32
}

pub(crate) fn answer<T>(reply: Reply<T>, outcome: Result<T, ErrorCode>) {
    // A client that hung up stays in its group until its session ends, as in Kafka.
    let _ = reply.send(outcome);
}

/// Each topic with the indexes of its partitions, which come in order.
pub fn by_topic<'a, T: Clone + PartialEq + 'a>(
    sorted: impl IntoIterator<Item = &'a (T, i32)>,
) -> Vec<(T, Vec<i32>)> {
    let mut topics: Vec<(T, Vec<i32>)> = Vec::new();
    for (topic, index) in sorted {
        match topics.last_mut() {
            Some((last, indexes)) if last == topic => indexes.push(*index),
            _ => topics.push((topic.clone(), vec![*index])),
        }
    }
    topics
}

/// A request's fields are slices of a receive buffer, which keeping them would keep alive whole.
pub(crate) fn own(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

fn own_bytes(bytes: &[u8]) -> Bytes {
    Bytes::copy_from_slice(bytes)
}
