//! Tests of the quorum, on real files.

mod commands;
mod faults;
mod file;
mod group;
mod messages;
mod network;
mod raft;

use std::sync::Arc;

pub use faults::Faults;
use uuid::Uuid;

use super::types::{MetadataBatch, RaftId};
use crate::metadata::{ClusterImage, record};
use crate::protocol::NodeId;

/// openraft's test suite makes its ids from numbers.
impl From<u64> for RaftId {
    fn from(number: u64) -> Self {
        Self {
            node: NodeId(number as i32),
            directory: Uuid::from_u128(number.into()),
        }
    }
}

fn empty_image() -> ClusterImage {
    ClusterImage::empty(Arc::default())
}

fn add_topic(name: &str) -> MetadataBatch {
    let topic = Uuid::new_v4().into_bytes();
    MetadataBatch(
        [record::TopicAdded {
            topic,
            name: name.into(),
        }
        .into()]
        .into(),
    )
}

fn topic_names(image: &ClusterImage) -> Vec<String> {
    let mut names: Vec<_> = image.topics().map(|topic| topic.name.to_string()).collect();
    names.sort();
    names
}
