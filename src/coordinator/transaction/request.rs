//! The requests that change a transactional id, independent of their wire versions.

use std::collections::BTreeSet;

use kafka_protocol::protocol::StrBytes;

use crate::coordinator::ProducerIdAndEpoch;
use crate::protocol::ProducerId;

/// Pairs of topic name and partition index.
pub type TopicPartitionSet = BTreeSet<(StrBytes, i32)>;

/// Which of Kafka's two transaction protocols a request belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionProtocol {
    V1,
    /// Every commit and abort bumps the producer epoch (KIP-890).
    V2,
}

/// A request that may change a transaction, and so may have to wait.
#[derive(Clone, Debug)]
pub enum TransactionRequest {
    Init {
        timeout_ms: i32,
        /// Set by a producer that bumps its own epoch (KIP-360). The request fails if that producer
        /// has been fenced.
        current: Option<ProducerIdAndEpoch>,
        /// A fresh producer id, for a new transactional id or one whose epochs are exhausted.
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
        /// A fresh producer id. Needed in V2 if the epochs of `producer` are exhausted.
        unused_id: Option<ProducerId>,
    },
}
