//! The brokers, controller and leaders that Metadata, DescribeCluster and DescribeTopicPartitions
//! report to a client.

use kafka_protocol::messages::BrokerId;

use super::RequestContext;
use crate::metadata::{ClusterImage, PartitionState};
use crate::protocol::{ErrorCode, NodeId};

/// The unfenced brokers that have an endpoint for the client's listener.
pub(super) struct ReachableBrokers(Vec<NodeId>);

impl ReachableBrokers {
    pub fn new(cx: &RequestContext, image: &ClusterImage) -> Self {
        let brokers = image
            .brokers()
            .filter(|broker| !broker.is_fenced() && broker.endpoint(&cx.listener).is_some());
        Self(brokers.map(|broker| broker.id).collect())
    }

    /// While every broker is fenced, this broker lists itself. Given an empty list, librdkafka drops every
    /// address that it has, and never connects again.
    pub fn is_listed(&self, cx: &RequestContext, node: NodeId) -> bool {
        self.0.contains(&node) || self.0.is_empty() && node == cx.shard.node_id()
    }

    /// The broker that clients should send admin requests to. Any broker accepts them, so during an
    /// election this names another broker, and the client does not wait for a controller.
    pub fn controller(&self, cx: &RequestContext) -> BrokerId {
        let elected = cx.shard.node.control.controller();
        let mut candidates = elected.into_iter().chain([cx.shard.node_id()]);
        let listed = candidates.find(|node| self.0.contains(node));
        BrokerId(listed.or(self.0.first().copied()).map_or(-1, |node| node.0))
    }

    /// A partition's error code and leader.
    pub fn leadership(&self, partition: &PartitionState) -> (i16, BrokerId) {
        match partition.leader {
            Some(leader) if self.0.contains(&leader) => (0, BrokerId(leader.0)),
            Some(_) => (ErrorCode::ListenerNotFound.code(), BrokerId(-1)),
            None => (ErrorCode::LeaderNotAvailable.code(), BrokerId(-1)),
        }
    }

    pub fn offline_replicas(&self, partition: &PartitionState) -> Vec<BrokerId> {
        let offline = partition.replicas.iter().filter(|it| !self.0.contains(it));
        offline.map(|node| BrokerId(node.0)).collect()
    }
}
