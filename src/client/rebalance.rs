//! What a rebalance callback is told.

use super::TopicPartition;

/// A change in the partitions of a [`GroupConsumer`](super::GroupConsumer). Each list is in order,
/// and not empty.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rebalance {
    /// These have been added, and no record has come from them yet. A seek decides the first.
    Assigned(Vec<TopicPartition>),
    /// These go to other members once the callback returns. A commit still counts.
    Revoked(Vec<TopicPartition>),
    /// The group has gone on without this member. Others may have these already, and a commit fails.
    Lost(Vec<TopicPartition>),
}
