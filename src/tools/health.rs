//! What is wrong with a cluster, for `hayase cluster describe` and the console.

use std::collections::BTreeMap;

use serde::Serialize;

use super::values::counted;
use crate::client::{Admin, DescribedCluster, Error, ErrorKind, QuorumInfo, TopicInfo};

pub(crate) struct Health {
    pub cluster: DescribedCluster,
    /// `None` without a controller. It is an error if this user may not ask, or the cluster has no
    /// quorum to describe.
    pub quorum: Result<Option<QuorumInfo>, Error>,
    /// For every broker in `cluster`, and for any other that partitions list.
    pub counts: BTreeMap<i32, ReplicaCounts>,
    leaderless: usize,
    under_replicated: usize,
    /// Replicas whose logs are damaged, missing, or cannot be opened. In order.
    pub damaged: Vec<DamagedReplica>,
    /// The live brokers that answered DescribeLogDirs, and those that did not. None is asked
    /// without a controller, or for a user who would be denied.
    pub answering: Vec<i32>,
    pub silent: Vec<i32>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct ReplicaCounts {
    pub leaders: usize,
    pub replicas: usize,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DamagedReplica {
    pub topic: String,
    pub partition: i32,
    pub broker: i32,
}

impl Health {
    pub fn assess(admin: &mut Admin, topics: &[TopicInfo]) -> Result<Self, Error> {
        let cluster = match admin.describe_cluster() {
            // Before 4.0, Kafka lists no fenced brokers.
            Err(error) if error.kind() == ErrorKind::Unsupported => admin.cluster()?.into(),
            cluster => cluster?,
        };
        let ids = cluster.brokers.iter().map(|it| it.info.id);
        let mut health = Self {
            quorum: cluster.may_describe.clone().and_then(|()| admin.quorum()),
            counts: ids.map(|id| (id, ReplicaCounts::default())).collect(),
            cluster,
            leaderless: 0,
            under_replicated: 0,
            damaged: Vec::new(),
            answering: Vec::new(),
            silent: Vec::new(),
        };
        for partition in topics.iter().flat_map(|topic| &topic.partitions) {
            for &id in &partition.replicas {
                let counts = health.counts.entry(id).or_default();
                counts.replicas += 1;
                counts.leaders += usize::from(partition.leader == Some(id));
            }
            health.leaderless += usize::from(partition.leader.is_none());
            health.under_replicated += usize::from(partition.is_under_replicated());
        }
        // Without a controller no broker is fenced, and each dead broker would cost a timeout.
        if health.cluster.may_describe.is_ok() && !health.lacks_controller() {
            health.ask_live_brokers(admin);
        }
        Ok(health)
    }

    fn ask_live_brokers(&mut self, admin: &mut Admin) {
        let live = self.cluster.brokers.iter().filter(|it| !it.is_fenced);
        for broker in live.map(|it| it.info.id) {
            match admin.damaged_replicas(broker) {
                Ok(replicas) => {
                    self.answering.push(broker);
                    self.damaged
                        .extend(replicas.into_iter().map(|it| DamagedReplica {
                            topic: it.topic,
                            partition: it.partition,
                            broker,
                        }));
                }
                Err(error) if error.is_denial() || error.kind() == ErrorKind::Unsupported => {}
                Err(_) => self.silent.push(broker),
            }
        }
        self.damaged.sort_unstable();
    }

    fn lacks_controller(&self) -> bool {
        matches!(self.quorum, Ok(None))
    }

    pub fn known_quorum(&self) -> Option<&QuorumInfo> {
        self.quorum.as_ref().ok()?.as_ref()
    }

    /// The voters that are no brokers, and those of them that the controller does not hear from.
    pub fn dedicated_controllers(&self) -> (Vec<i32>, Vec<i32>) {
        let is_dedicated = |id: &i32| self.cluster.brokers.iter().all(|it| it.info.id != *id);
        let dedicated = |voters: &[i32]| voters.iter().copied().filter(is_dedicated).collect();
        let quorum = self.known_quorum();
        quorum.map_or_else(Default::default, |it| {
            (dedicated(&it.voters), dedicated(&it.silent))
        })
    }

    /// Such as `2 leaderless partitions`. Empty if the cluster is healthy.
    pub fn problems(&self) -> Vec<String> {
        let brokers = &self.cluster.brokers;
        let counts = [
            (
                brokers.iter().filter(|it| it.is_fenced).count(),
                "fenced broker",
            ),
            (
                self.counts.len().saturating_sub(brokers.len()),
                "missing broker",
            ),
            (self.leaderless, "leaderless partition"),
            (self.under_replicated, "under-replicated partition"),
            (self.damaged.len(), "damaged replica"),
            (self.silent.len(), "silent broker"),
            (self.dedicated_controllers().1.len(), "silent controller"),
        ];
        let counts = counts.into_iter().filter(|(count, _)| *count > 0);
        let no_controller = self.lacks_controller().then(|| "no controller".to_owned());
        (no_controller.into_iter())
            .chain(counts.map(|(count, noun)| counted(count, noun)))
            .collect()
    }
}
