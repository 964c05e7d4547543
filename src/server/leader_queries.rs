//! Takes queries to the leaders of their partitions, on this broker or on others, to measure groups'
//! lag. A leader that does not answer in time is left out.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_util::future::{join, join_all};
use tracing::debug;

use super::peers::PeerConnection;
use super::shard::{Partition, Shard};
use super::stream::with_timeout;
use crate::metadata::ClusterImage;
use crate::protocol::{NodeId, PartitionId};
use crate::runtime;

/// No query waits longer.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) type Answers<Q> = Vec<(Q, <Q as LeaderQuery>::Answer)>;

pub(super) trait LeaderQuery: Copy + Ord + Hash + Send + 'static {
    type Answer: Send + 'static;
    /// For all queries together.
    const TIMEOUT: Duration;

    fn partition(self) -> PartitionId;

    /// `None` if the replica does not lead, or does not know.
    async fn answer(self, partition: &Partition) -> Option<Self::Answer>;

    /// Asks another broker. `queries` are sorted, and their partitions are in `image`.
    async fn exchange(
        queries: &[Self],
        image: &ClusterImage,
        connection: &mut PeerConnection,
    ) -> io::Result<Answers<Self>>;
}

pub(super) async fn ask<Q: LeaderQuery>(
    shard: &Rc<Shard>,
    queries: impl Iterator<Item = Q>,
) -> HashMap<Q, Q::Answer> {
    let (image, mut here) = (shard.image(), Vec::new());
    let mut elsewhere = HashMap::<NodeId, BTreeSet<Q>>::default();
    for query in queries {
        let leader = (image.partition(query.partition())).and_then(|(_, state)| state.leader);
        match leader.filter(|&leader| leader != shard.node_id()) {
            Some(leader) => _ = elsewhere.entry(leader).or_default().insert(query),
            None => here.push(query),
        }
        runtime::yield_if_needed().await;
    }
    let brokers = elsewhere.into_iter().map(async |(leader, queries)| {
        let queries = Vec::from_iter(queries);
        (with_timeout(Q::TIMEOUT, ask_broker(shard, &image, leader, &queries)).await)
            .inspect_err(|error| debug!("no answer from node {leader} for groups' lag: {error}"))
    });
    let (local, remote) = join(ask_shards(shard, here, Q::TIMEOUT), join_all(brokers)).await;
    (local
        .into_iter()
        .chain(remote.into_iter().flatten().flatten()))
    .collect()
}

/// Asks this broker's replicas.
pub(super) async fn ask_shards<Q: LeaderQuery>(
    shard: &Rc<Shard>,
    queries: Vec<Q>,
    timeout: Duration,
) -> Answers<Q> {
    let (view, mut by_owner) = (shard.view(), HashMap::<_, BTreeSet<Q>>::default());
    for query in queries {
        if let Some(owner) = view.owner_of(query.partition()) {
            by_owner.entry(owner).or_default().insert(query);
        }
        runtime::yield_if_needed().await;
    }
    // A shard that is slow stops early enough to give the answers that it has.
    let deadline = Instant::now() + timeout * 3 / 4;
    let shards = by_owner.into_iter().map(|(owner, queries)| {
        let answers = shard.call(owner, move |owner| answer_until(owner, queries, deadline));
        with_timeout(timeout, async { Ok(answers.await) })
    });
    join_all(shards)
        .await
        .into_iter()
        .flatten()
        .flatten()
        .collect()
}

async fn answer_until<Q: LeaderQuery>(
    shard: Rc<Shard>,
    queries: BTreeSet<Q>,
    deadline: Instant,
) -> Answers<Q> {
    let mut answers = Vec::new();
    for query in queries
        .into_iter()
        .take_while(|_| Instant::now() < deadline)
    {
        if let Some(partition) = shard.replicas.partition(query.partition()) {
            answers.extend(query.answer(&partition).await.map(|answer| (query, answer)));
        }
        runtime::yield_if_needed().await;
    }
    answers
}

async fn ask_broker<Q: LeaderQuery>(
    shard: &Shard,
    image: &ClusterImage,
    leader: NodeId,
    queries: &[Q],
) -> io::Result<Answers<Q>> {
    let connections = &shard.peers.lag_connections;
    let mut kept = connections.borrow_mut().remove(&leader);
    loop {
        let is_new = kept.is_none();
        let mut connection = match kept.take() {
            Some(connection) => connection,
            None => shard.peers.connect(leader, CONNECTION_TIMEOUT).await?,
        };
        match Q::exchange(queries, image, &mut connection).await {
            Ok(answers) => {
                connections.borrow_mut().insert(leader, connection);
                return Ok(answers);
            }
            Err(error) if is_new => return Err(error),
            // The other broker may have restarted since the connection was last used.
            Err(_) => {}
        }
    }
}
