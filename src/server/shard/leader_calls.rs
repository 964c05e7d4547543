//! Routes a [`LeaderCall`] to the leader of its partition.

use std::rc::Rc;

use super::Shard;
use crate::partition::{LeaderCall, LeaderReply, RequestKind, serve_call};
use crate::protocol::{ErrorCode, PartitionId};

/// Makes one attempt. The leader may be this broker.
pub async fn call_leader(shard: &Rc<Shard>, id: PartitionId, call: LeaderCall) -> LeaderReply {
    let leader = shard
        .image()
        .partition(id)
        .and_then(|(_, state)| state.leader);
    match leader.ok_or(ErrorCode::LeaderNotAvailable)? {
        leader if leader == shard.node_id() => call_local_leader(shard, id, call).await,
        leader => shard.peers.call_leader(leader, id, call).await,
    }
}

pub async fn call_local_leader(
    shard: &Rc<Shard>,
    id: PartitionId,
    call: LeaderCall,
) -> LeaderReply {
    (shard.replicas.gate.pass(RequestKind::Other, |it| it == id)).await;
    let owner = shard
        .view()
        .owner_of(id)
        .ok_or(ErrorCode::NotLeaderOrFollower)?;
    let serve = move |owner: Rc<Shard>| serve_call(owner.replicas.clone(), id, call);
    shard.call(owner, serve).await
}
