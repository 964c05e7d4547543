//! Replicates each partition that a manager follows from its leader.
//!
//! A manager has one fetcher for each broker that leads any of its partitions. A fetcher starts with
//! its first partition and ends with its last, so a lone broker has none.

mod failures;
mod replica_fetcher;
mod session;

use std::collections::BTreeMap;
use std::rc::Rc;

use self::replica_fetcher::ReplicaFetcher;
use super::env::Environment;
use super::manager::ReplicaManager;

/// Keeps each partition with the fetcher for its present leader.
pub(super) async fn assign_partitions<E: Environment>(manager: Rc<ReplicaManager<E>>) {
    let mut fetchers = BTreeMap::<_, Rc<ReplicaFetcher<E>>>::new();
    loop {
        for id in manager.context.queues.fetch_changes.take().await {
            let partition = manager.partition(id).filter(|it| !it.is_stopping());
            let leader = partition
                .filter(|it| !it.is_leader())
                .and_then(|it| it.leader());
            fetchers.retain(|node, fetcher| Some(*node) == leader || fetcher.remove(id));
            if let Some(leader) = leader {
                let start = || ReplicaFetcher::start(manager.clone(), leader);
                fetchers.entry(leader).or_insert_with(start).add(id);
            }
        }
    }
}
