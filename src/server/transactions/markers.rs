//! Takes a transaction marker to the leader of its partitions.

use std::rc::Rc;

use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::write_txn_markers_response::WritableTxnMarkerResult;
use kafka_protocol::messages::{TopicName, WriteTxnMarkersRequest, WriteTxnMarkersResponse};

use super::peers::{Codes, Errand, Outcomes};
use crate::coordinator::by_topic;
use crate::coordinator::transaction::TopicPartitionSet;
use crate::protocol::NodeId;
use crate::protocol::batch::Marker;
use crate::server::markers::write_local;
use crate::server::shard::Shard;

/// Has the broker `leader` write the marker, whether that is this one or another.
pub async fn write(
    shard: &Rc<Shard>,
    leader: NodeId,
    marker: Marker,
    partitions: &TopicPartitionSet,
) -> Outcomes {
    if leader == shard.node_id() {
        let entry = |(topic, index)| (topic, index, marker);
        return write_local(shard, partitions.iter().cloned().map(entry).collect()).await;
    }
    (shard
        .peers
        .markers
        .run(shard, leader, marker, partitions.clone()))
    .await
}

impl Errand for Marker {
    type Request = WriteTxnMarkersRequest;
    const VERSION: i16 = 1;

    fn request<'a>(
        errands: impl Iterator<Item = (&'a Self, &'a TopicPartitionSet)>,
    ) -> Self::Request {
        let topic = |(name, indexes)| {
            WritableTxnMarkerTopic::default()
                .with_name(TopicName(name))
                .with_partition_indexes(indexes)
        };
        let markers = errands.map(|(marker, partitions)| {
            WritableTxnMarker::default()
                .with_producer_id(marker.producer_id.0.into())
                .with_producer_epoch(marker.producer_epoch)
                .with_coordinator_epoch(marker.coordinator_epoch)
                .with_transaction_result(marker.commit)
                .with_topics(by_topic(partitions).into_iter().map(topic).collect())
        });
        WriteTxnMarkersRequest::default().with_markers(markers.collect())
    }

    fn codes(response: WriteTxnMarkersResponse) -> Vec<Codes> {
        let codes = |marker: WritableTxnMarkerResult| {
            let topics = marker.topics.into_iter().flat_map(|topic| {
                let results = topic.partitions.into_iter();
                results.map(move |it| ((topic.name.0.clone(), it.partition_index), it.error_code))
            });
            topics.collect()
        };
        response.markers.into_iter().map(codes).collect()
    }
}
