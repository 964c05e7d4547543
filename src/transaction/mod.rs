//! The transaction coordinator. No I/O.
//!
//! A [`Coordinator`] is the state machine of one partition of `__transaction_state`. Requests, the
//! time and the outcomes of writes and markers go in. Records to append, markers to send and the
//! next deadline come out, and each request is answered through the [`Reply`] that came with it.

mod coordinator;
#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod record;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use kafka_protocol::protocol::StrBytes;

pub use self::coordinator::{Coordinator, Markers};
pub use self::record::{State, Transaction};
use crate::group::Reply;
pub use crate::group::{Producer, by_topic};
use crate::protocol::ProducerId;

/// Topics' names and partitions' indexes.
pub type Partitions = BTreeSet<(StrBytes, i32)>;

/// The `transaction.*` settings that the state machine acts on.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub max_ids: usize,
    pub max_timeout_ms: i32,
    pub timeout_check_interval_ms: i64,
    pub id_expiration_ms: i64,
    pub expiration_check_interval_ms: i64,
}

impl Producer {
    /// Whether a higher epoch may be given out. The very last is kept for fencing this one.
    pub fn has_epochs_left(self) -> bool {
        self.epoch < i16::MAX - 1
    }
}

/// Which of Kafka's two transaction protocols a request belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    First,
    /// Every commit and abort raises the epoch.
    Second,
}

/// A request that may change a transaction, and so may have to wait.
#[derive(Clone, Debug)]
pub enum Request {
    Init {
        timeout_ms: i32,
        /// Set by a producer that wants a new epoch for itself, unless it has been replaced.
        current: Option<Producer>,
        /// An unused id, for a new transactional id or one that is out of epochs.
        spare: ProducerId,
    },
    Add {
        producer: Producer,
        partitions: Partitions,
        protocol: Protocol,
    },
    End {
        producer: Producer,
        commit: bool,
        protocol: Protocol,
        /// An unused id. Needed in the second protocol, if `producer` has no epochs left.
        spare: Option<ProducerId>,
    },
}

/// Gives the id and epoch with which the producer goes on.
type ProducerReply = Reply<Producer>;
