//! The requests that change a transactional id, independent of their wire versions.

use std::collections::BTreeSet;

use kafka_protocol::protocol::StrBytes;

use crate::coordinator::ProducerIdAndEpoch;
use crate::protocol::ProducerId;

/// Topics' names and partitions' indexes.
pub type TopicPartitionSet = BTreeSet<(StrBytes, i32)>;

/// Which of Kafka's two transaction protocols a request belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionProtocol {
    V1,
    /// Every commit and abort raises the epoch.
    V2,
}

/// A request that may change a transaction, and so may have to wait.
#[derive(Clone, Debug)]
pub enum TransactionRequest {
    Init {
        timeout_ms: i32,
        /// Set by a producer that wants a new epoch for itself, unless it has been replaced.
        current: Option<ProducerIdAndEpoch>,
        /// An unused id, for a new transactional id or one that is out of epochs.
        unused_id: ProducerId,
    },
    Add {
        producer: ProducerIdAndEpoch,
        partitions: TopicPartitionSet,
        protocol: TransactionProtocol,
    },
    End {
        producer: ProducerIdAndEpoch,
        commit: bool,
        protocol: TransactionProtocol,
        /// An unused id. Needed in the second protocol, if `producer` has no epochs left.
        unused_id: Option<ProducerId>,
    },
}
