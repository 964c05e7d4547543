//! Transaction markers as WriteTxnMarkers requests to another broker.

use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::write_txn_markers_response::WritableTxnMarkerResult;
use kafka_protocol::messages::{TopicName, WriteTxnMarkersRequest, WriteTxnMarkersResponse};

use super::batching::{BatchedPeerRequest, PartitionErrorCodes};
use crate::coordinator::by_topic;
use crate::coordinator::transaction::TopicPartitionSet;
use crate::protocol::batch::Marker;

impl BatchedPeerRequest for Marker {
    type Request = WriteTxnMarkersRequest;
    const VERSION: i16 = 1;

    fn request<'a>(
        items: impl Iterator<Item = (&'a Self, &'a TopicPartitionSet)>,
    ) -> Self::Request {
        let topic = |(name, indexes)| {
            WritableTxnMarkerTopic::default()
                .with_name(TopicName(name))
                .with_partition_indexes(indexes)
        };
        let markers = items.map(|(marker, partitions)| {
            WritableTxnMarker::default()
                .with_producer_id(marker.producer_id.0.into())
                .with_producer_epoch(marker.producer_epoch)
                .with_coordinator_epoch(marker.coordinator_epoch)
                .with_transaction_result(marker.commit)
                .with_topics(by_topic(partitions).into_iter().map(topic).collect())
        });
        WriteTxnMarkersRequest::default().with_markers(markers.collect())
    }

    fn codes(response: WriteTxnMarkersResponse) -> Vec<PartitionErrorCodes> {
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
