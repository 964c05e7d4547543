//! WriteTxnMarkers: from another broker's transaction coordinator, or from an operator who aborts a
//! transaction by hand.

use kafka_protocol::messages::write_txn_markers_request::WritableTxnMarkerTopic;
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{WriteTxnMarkersRequest, WriteTxnMarkersResponse};

use super::{RequestContext, error_code_of};
use crate::protocol::ProducerId;
use crate::protocol::batch::Marker;
use crate::server::shard::write_local_markers;

pub(super) async fn handle(
    cx: &RequestContext,
    request: WriteTxnMarkersRequest,
) -> WriteTxnMarkersResponse {
    let mut asked = Vec::new();
    for wire in &request.markers {
        let marker = Marker {
            producer_id: ProducerId(wire.producer_id.0),
            producer_epoch: wire.producer_epoch,
            coordinator_epoch: wire.coordinator_epoch,
            commit: wire.transaction_result,
            bumps_epoch: wire.transaction_version >= 2,
        };
        for topic in &wire.topics {
            let indexes = topic.partition_indexes.iter();
            asked.extend(indexes.map(|&index| (topic.name.0.clone(), index, marker)));
        }
    }
    let results = match cx.authorize_operator() {
        Ok(()) => write_local_markers(&cx.shard, asked).await,
        Err(code) => vec![Err(code); asked.len()],
    };
    let mut results = results.into_iter();
    let mut answer_topic = |topic: &WritableTxnMarkerTopic| {
        let partitions = topic.partition_indexes.iter().zip(&mut results);
        let partitions = partitions.map(|(&index, result)| {
            WritableTxnMarkerPartitionResult::default()
                .with_partition_index(index)
                .with_error_code(error_code_of(result))
        });
        WritableTxnMarkerTopicResult::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.collect())
    };
    let markers = request.markers.iter().map(|wire| {
        WritableTxnMarkerResult::default()
            .with_producer_id(wire.producer_id)
            .with_topics(wire.topics.iter().map(&mut answer_topic).collect())
    });
    WriteTxnMarkersResponse::default().with_markers(markers.collect())
}
