//! Writes transaction markers to the partitions that this broker leads.

use std::rc::Rc;

use futures_lite::future::zip;
use futures_util::future::Either;
use kafka_protocol::protocol::StrBytes;

use super::coordinator;
use super::partition::Partition;
use super::shard::Shard;
use crate::metadata::OFFSETS_TOPIC;
use crate::protocol::batch::Marker;
use crate::protocol::{ErrorCode, ProducerId};

/// In place of a marker, asks any replica to sync its log and to write nothing. Kafka has no request
/// for that. A broker that does not know it answers INVALID_REQUEST, as for any negative producer id.
pub const SYNC_ONLY: Marker = Marker {
    producer_id: ProducerId(-2),
    producer_epoch: -1,
    coordinator_epoch: -1,
    commit: false,
    bumps_epoch: false,
};

/// Gives one result for each topic, partition and marker, once that is committed or has failed.
pub async fn write_local(
    shard: &Rc<Shard>,
    markers: Vec<(StrBytes, i32, Marker)>,
) -> Vec<Result<(), ErrorCode>> {
    let view = shard.view();
    let is_for_groups = |(topic, ..): &&(StrBytes, i32, Marker)| topic == OFFSETS_TOPIC;
    let route =
        |(topic, index, marker): &(StrBytes, _, _)| Ok((view.route(topic, *index)?, *marker));
    let write = |partition: Rc<Partition>, marker| {
        if marker == SYNC_ONLY {
            return Either::Left(partition.sync());
        }
        let written = partition.write_marker(marker);
        Either::Right(async move { written.await.map(drop) })
    };
    let routed = markers.iter().filter(|it| !is_for_groups(it)).map(route);
    let plain = shard.try_on_partitions(routed.collect(), write);
    let for_groups = (markers.iter().filter(is_for_groups))
        .map(|&(_, index, marker)| coordinator::write_marker(shard, index, marker));
    let (plain, for_groups) = zip(plain, coordinator::gather(for_groups)).await;
    let (mut plain, mut for_groups) = (plain.into_iter(), for_groups.into_iter());
    let results = markers.iter().filter_map(|it| match is_for_groups(&it) {
        true => for_groups.next(),
        false => plain.next(),
    });
    results.collect()
}
