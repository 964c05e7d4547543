//! Writes transaction markers to the partitions that this broker leads.

use std::rc::Rc;

use kafka_protocol::protocol::StrBytes;

use super::partition::Partition;
use super::shard::Shard;
use crate::protocol::ErrorCode;
use crate::protocol::batch::Marker;

/// Gives one result for each topic, partition and marker, once that is committed or has failed.
pub async fn write_local(
    shard: &Rc<Shard>,
    markers: Vec<(StrBytes, i32, Marker)>,
) -> Vec<Result<(), ErrorCode>> {
    let view = shard.view();
    let route =
        |(topic, index, marker): &(StrBytes, _, _)| Ok((view.route(topic, *index)?, *marker));
    let write = |partition: Rc<Partition>, marker| {
        let written = partition.write_marker(marker);
        async move { written.await.map(drop) }
    };
    let routed = markers.iter().map(route).collect();
    shard.try_on_partitions(routed, write).await
}
