//! How request handlers reach the group and transaction coordinators, which run on the shards that
//! own the partitions of the internal topics.

pub mod commit_sync;
mod internal_topic;
mod routing;
pub mod transactions;

pub use internal_topic::internal_topic;
pub use routing::{
    ask_group, committed_offsets, distinct, gather, list_all, list_groups, share_partitions,
    with_coordinator, with_group,
};
