//! The brokers, and what is wrong with the cluster.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::client::{Admin, ClusterInfo, TopicInfo};
use crate::tools::sizes::Sizes;
use crate::tools::values::counted;

#[derive(Default)]
pub struct Health {
    pub cluster_id: Option<String>,
    /// The live ones, and those that are only known from the replicas that they should have.
    pub brokers: Vec<BrokerSample>,
    /// Empty if the cluster is healthy.
    pub problems: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct BrokerSample {
    id: i32,
    address: Option<String>,
    rack: Option<String>,
    live: bool,
    controller: bool,
    leaders: usize,
    replicas: usize,
}

impl Health {
    pub fn assess(
        admin: &mut Admin,
        cluster: ClusterInfo,
        topics: &[TopicInfo],
        sizes: &Sizes,
    ) -> Self {
        let mut brokers = BTreeMap::<i32, BrokerSample>::new();
        let mut damaged = 0;
        for info in cluster.brokers {
            let broker = brokers.entry(info.id).or_default();
            broker.address = Some(match info.host.contains(':') {
                true => format!("[{}]:{}", info.host, info.port),
                false => format!("{}:{}", info.host, info.port),
            });
            (broker.rack, broker.live) = (info.rack, true);
            if sizes.failures.iter().all(|(id, _)| *id != info.id) {
                damaged += admin.damaged_replicas(info.id).map_or(0, |it| it.len());
            }
        }
        let (mut leaderless, mut under_replicated) = (0, 0);
        for partition in topics.iter().flat_map(|topic| &topic.partitions) {
            for &id in &partition.replicas {
                let broker = brokers.entry(id).or_default();
                broker.replicas += 1;
                broker.leaders += usize::from(partition.leader == Some(id));
            }
            let is_short = partition.in_sync.len() < partition.replicas.len();
            leaderless += usize::from(partition.leader.is_none());
            under_replicated += usize::from(partition.leader.is_some() && is_short);
        }
        // An error means a cluster without a quorum to describe, or a user who may not ask.
        let controller = admin.quorum().ok().map(|it| it.map(|quorum| quorum.leader));
        for (&id, broker) in &mut brokers {
            (broker.id, broker.controller) = (id, controller == Some(Some(id)));
        }
        let counts = [
            (
                brokers.values().filter(|it| !it.live).count(),
                "missing broker",
            ),
            (leaderless, "leaderless partition"),
            (under_replicated, "under-replicated partition"),
            (damaged, "damaged replica"),
        ];
        let counts = counts.into_iter().filter(|(count, _)| *count > 0);
        let no_controller = (controller == Some(None)).then(|| "No controller".to_owned());
        let problems =
            (no_controller.into_iter()).chain(counts.map(|(it, noun)| counted(it, noun)));
        Self {
            cluster_id: cluster.id,
            brokers: brokers.into_values().collect(),
            problems: problems.collect(),
        }
    }
}
