//! The brokers, as the cluster's page lists them.

use serde::Serialize;

use crate::tools::health::{Health, ReplicaCounts};

#[derive(Serialize)]
pub struct BrokerSample {
    id: i32,
    /// Unknown for a broker that only partitions list.
    address: Option<String>,
    rack: Option<String>,
    live: bool,
    controller: bool,
    leaders: usize,
    replicas: usize,
}

pub fn sample(health: &Health) -> Vec<BrokerSample> {
    let sample = |(&id, counts): (&i32, &ReplicaCounts)| {
        let broker = health.cluster.brokers.iter().find(|it| it.info.id == id);
        BrokerSample {
            id,
            address: broker.map(|it| it.info.address()),
            rack: broker.and_then(|it| it.info.rack.clone()),
            live: broker.is_some_and(|it| !it.is_fenced),
            controller: health.known_quorum().is_some_and(|it| it.leader == id),
            leaders: counts.leaders,
            replicas: counts.replicas,
        }
    };
    health.counts.iter().map(sample).collect()
}
