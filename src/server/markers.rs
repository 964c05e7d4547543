//! Writes transaction markers to the partitions that this broker leads.

use std::rc::Rc;

use kafka_protocol::protocol::StrBytes;

use super::shard::Shard;
use crate::protocol::ErrorCode;
use crate::protocol::batch::Marker;

/// Gives one result for each topic, partition and marker, once that is committed or has failed.
pub async fn write_local(
    shard: &Rc<Shard>,
    markers: Vec<(StrBytes, i32, Marker)>,
) -> Vec<Result<(), ErrorCode>> {
    let view = shard.view();
    let route = |(topic, index, marker): (StrBytes, _, _)| Ok((view.route(&topic, index)?, marker));
    let routed = markers.into_iter().map(route).collect();
    (shard.try_on_owners(routed, |owner, id, marker| {
        owner.replicas.write_marker(id, marker)
    }))
    .await
}
