//! Routes transaction markers to the leaders of their partitions.

use std::rc::Rc;

use kafka_protocol::protocol::StrBytes;

use super::Shard;
use crate::coordinator::transaction::TopicPartitionSet;
use crate::protocol::NodeId;
use crate::protocol::batch::Marker;
use crate::server::peers::PartitionResults;

/// Has `leader`, which may be this broker, write the marker to its partitions.
pub async fn write_marker(
    shard: &Rc<Shard>,
    leader: NodeId,
    marker: Marker,
    partitions: &TopicPartitionSet,
) -> PartitionResults {
    if leader != shard.node_id() {
        return (shard.peers.write_marker(leader, marker, partitions.clone())).await;
    }
    let entry = |(topic, index)| (topic, index, marker);
    write_local_markers(shard, partitions.iter().cloned().map(entry).collect()).await
}

/// Writes markers to partitions that this broker leads. Returns a result for each, once all are
/// committed or have failed.
pub async fn write_local_markers(
    shard: &Rc<Shard>,
    markers: Vec<(StrBytes, i32, Marker)>,
) -> PartitionResults {
    let view = shard.view();
    let route = |(topic, index, marker): (StrBytes, _, _)| Ok((view.route(&topic, index)?, marker));
    let routed = markers.into_iter().map(route).collect();
    (shard.try_on_owners(routed, |owner, id, marker| {
        owner.replicas.write_marker(id, marker)
    }))
    .await
}
