//! Takes a coordinator's markers to the leaders of their partitions, and the outcomes back.

use std::collections::BTreeMap;
use std::rc::Rc;

use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::write_txn_markers_response::WritableTxnMarkerResult;
use kafka_protocol::messages::{TopicName, WriteTxnMarkersRequest, WriteTxnMarkersResponse};

use super::peers::{Codes, Errand, Outcomes};
use crate::broker::coordinator::Caller;
use crate::broker::markers::write_local;
use crate::broker::shard::Shard;
use crate::coordinator::by_topic;
use crate::coordinator::transaction::{PendingMarkers, TopicPartitionSet, TransactionCoordinator};
use crate::protocol::batch::Marker;
use crate::protocol::{ErrorCode, NodeId};
use crate::runtime;

pub(super) fn send(
    shard: &Rc<Shard>,
    markers: PendingMarkers,
    caller: &dyn Fn() -> Caller<TransactionCoordinator>,
) {
    let image = shard.image();
    let mut by_leader: BTreeMap<Option<NodeId>, TopicPartitionSet> = BTreeMap::new();
    for (topic, index) in markers.partitions {
        let state = (image.topic(&topic)).and_then(|it| it.partitions.get(index as usize));
        let led = by_leader.entry(state.and_then(|it| it.leader));
        led.or_default().insert((topic, index));
    }
    for (leader, partitions) in by_leader {
        let (shard, caller, id) = (shard.clone(), caller(), markers.id.clone());
        runtime::spawn(async move {
            let outcomes = write(&shard, leader, markers.marker, &partitions).await;
            caller.tell(&shard, |coordinator, now| {
                for (partition, outcome) in partitions.into_iter().zip(outcomes) {
                    coordinator.marker_ended(&id, partition, outcome, now);
                }
            });
        });
    }
}

/// Has the broker `leader` write the marker, whether that is this one or another.
pub(in crate::broker) async fn write(
    shard: &Rc<Shard>,
    leader: Option<NodeId>,
    marker: Marker,
    partitions: &TopicPartitionSet,
) -> Outcomes {
    match leader {
        None => vec![Err(ErrorCode::LeaderNotAvailable); partitions.len()],
        Some(leader) if leader == shard.node_id() => {
            let entry = |(topic, index)| (topic, index, marker);
            write_local(shard, partitions.iter().cloned().map(entry).collect()).await
        }
        Some(leader) => {
            let lanes = &shard.peers.markers;
            lanes.run(shard, leader, marker, partitions.clone()).await
        }
    }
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
