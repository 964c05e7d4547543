//! Brokers, leaders, and moving replicas. None of it is public.

use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, DescribeClusterRequest,
    DescribeTopicPartitionsRequest, ElectLeadersRequest, ListPartitionReassignmentsRequest,
    UnregisterBrokerRequest,
};

use super::{
    Admin, AdminTarget, BrokerInfo, ClusterInfo, Effect, ITEMS_PER_REQUEST, allows, check_change,
    ids,
};
use crate::client::engine::wire::text;
use crate::client::{Error, ErrorKind, TopicPartition};
use crate::protocol::{AUTO_REBALANCE_TAG, DRAINED_TAG, ErrorCode};
use crate::security::acl::Operation;

/// Every registered broker, whether or not it is live.
pub(crate) struct DescribedCluster {
    pub cluster_id: String,
    pub rebalances_by_itself: bool,
    /// The error that requests which need Describe on the cluster would get. Unlike those, this
    /// puts no denial in a Hayase broker's log.
    pub may_describe: Result<(), Error>,
    /// Ordered by id.
    pub brokers: Vec<DescribedBroker>,
}

pub(crate) struct DescribedBroker {
    pub info: BrokerInfo,
    pub is_fenced: bool,
    pub is_drained: bool,
}

/// All that Metadata says, which lists only the live brokers.
impl From<ClusterInfo> for DescribedCluster {
    fn from(cluster: ClusterInfo) -> Self {
        let live = |info| DescribedBroker {
            info,
            is_fenced: false,
            is_drained: false,
        };
        Self {
            cluster_id: cluster.id.unwrap_or_default(),
            rebalances_by_itself: false,
            may_describe: Ok(()),
            brokers: cluster.brokers.into_iter().map(live).collect(),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Election {
    Preferred = 0,
    Unclean = 1,
}

/// The replicas that may lead a partition whose ISR is empty (KIP-966).
pub(crate) struct EligibleLeaders {
    pub partition: TopicPartition,
    pub eligible: Vec<i32>,
    pub last_known: Vec<i32>,
}

/// A partition whose replicas are being moved.
pub(crate) struct OngoingReassignment {
    pub partition: TopicPartition,
    pub adding: Vec<i32>,
    pub removing: Vec<i32>,
}

impl Admin {
    pub(crate) fn describe_cluster(&mut self) -> Result<DescribedCluster, Error> {
        let request = DescribeClusterRequest::default()
            .with_include_fenced_brokers(true)
            .with_include_cluster_authorized_operations(true);
        let reply = self.call(AdminTarget::Any, Effect::Idempotent, &request, |reply| {
            Error::check(reply.error_code, reply.error_message.as_deref()).map(|()| reply)
        })?;
        let mut brokers: Vec<_> = (reply.brokers.iter())
            .map(|broker| DescribedBroker {
                info: BrokerInfo {
                    id: *broker.broker_id,
                    host: broker.host.to_string(),
                    port: broker.port as u16,
                    rack: broker.rack.as_ref().map(ToString::to_string),
                },
                is_fenced: broker.is_fenced,
                is_drained: broker.unknown_tagged_fields.contains_key(&DRAINED_TAG),
            })
            .collect();
        brokers.sort_by_key(|broker| broker.info.id);
        Ok(DescribedCluster {
            cluster_id: reply.cluster_id.to_string(),
            rebalances_by_itself: (reply.unknown_tagged_fields).contains_key(&AUTO_REBALANCE_TAG),
            may_describe: match allows(reply.cluster_authorized_operations, Operation::Describe) {
                true => Ok(()),
                false => Err(Error::refusal(ErrorCode::ClusterAuthorizationFailed, None)),
            },
            brokers,
        })
    }

    /// The reassignments in progress, sorted. Only the controller is sure to be up to date.
    pub(crate) fn reassignments(&mut self) -> Result<Vec<OngoingReassignment>, Error> {
        let request = ListPartitionReassignmentsRequest::default()
            .with_topics(None)
            .with_timeout_ms(self.timeout_ms());
        let topics = self.call(
            AdminTarget::Controller,
            Effect::Idempotent,
            &request,
            |reply| {
                Error::check(reply.error_code, reply.error_message.as_deref())
                    .map(|()| reply.topics)
            },
        )?;
        let mut moving = Vec::new();
        for topic in &topics {
            moving.extend(topic.partitions.iter().map(|each| OngoingReassignment {
                partition: TopicPartition::new(topic.name.as_str(), each.partition_index),
                adding: ids(&each.adding_replicas),
                removing: ids(&each.removing_replicas),
            }));
        }
        moving.sort_by(|a, b| a.partition.cmp(&b.partition));
        Ok(moving)
    }

    /// Reassigns each partition to its replicas. `None` cancels its reassignment, if it has one.
    /// After an error, some of the reassignments may have started.
    pub(crate) fn reassign(
        &mut self,
        moves: &[(&TopicPartition, Option<&[i32]>)],
    ) -> Result<(), Error> {
        for moves in moves.chunks(ITEMS_PER_REQUEST) {
            let topics = moves.chunk_by(|a, b| a.0.topic == b.0.topic).map(|moves| {
                let partitions = moves.iter().map(|(partition, replicas)| {
                    ReassignablePartition::default()
                        .with_partition_index(partition.partition)
                        .with_replicas(
                            replicas.map(|ids| ids.iter().map(|id| BrokerId(*id)).collect()),
                        )
                });
                ReassignableTopic::default()
                    .with_name(text(&moves[0].0.topic))
                    .with_partitions(partitions.collect())
            });
            let request = AlterPartitionReassignmentsRequest::default()
                .with_topics(topics.collect())
                .with_timeout_ms(self.timeout_ms());
            self.call(
                AdminTarget::Controller,
                Effect::Idempotent,
                &request,
                |reply| {
                    Error::check(reply.error_code, reply.error_message.as_deref())?;
                    for topic in &reply.responses {
                        for each in &topic.partitions {
                            if each.error_code != ErrorCode::NoReassignmentInProgress.code() {
                                Error::check(each.error_code, each.error_message.as_deref())
                                    .map_err(|error| error.at(&topic.name, each.partition_index))?;
                            }
                        }
                    }
                    Ok(())
                },
            )?;
        }
        Ok(())
    }

    /// Elects each partition's preferred leader, if that replica is live and in the ISR.
    pub(crate) fn elect_preferred(&mut self, partitions: &[&TopicPartition]) -> Result<(), Error> {
        let passed_over = [
            ErrorCode::PreferredLeaderNotAvailable,
            ErrorCode::UnknownTopicOrPartition,
        ];
        self.elect(Election::Preferred, partitions, &passed_over)
    }

    /// Fails for a partition that needs an election and cannot have it, unless the reason is
    /// `passed_over`.
    pub(crate) fn elect(
        &mut self,
        election: Election,
        partitions: &[&TopicPartition],
        passed_over: &[ErrorCode],
    ) -> Result<(), Error> {
        let is_failure = |code: i16| {
            (passed_over.iter().chain(&[ErrorCode::ElectionNotNeeded])).all(|it| it.code() != code)
        };
        for partitions in partitions.chunks(ITEMS_PER_REQUEST) {
            let topics = partitions.chunk_by(|a, b| a.topic == b.topic).map(|group| {
                TopicPartitions::default()
                    .with_topic(text(&group[0].topic))
                    .with_partitions(group.iter().map(|each| each.partition).collect())
            });
            let request = ElectLeadersRequest::default()
                .with_election_type(election as i8)
                .with_topic_partitions(Some(topics.collect()))
                .with_timeout_ms(self.timeout_ms());
            self.call(
                AdminTarget::Controller,
                Effect::Idempotent,
                &request,
                |reply| {
                    Error::check(reply.error_code, None)?;
                    for topic in &reply.replica_election_results {
                        for each in topic
                            .partition_result
                            .iter()
                            .filter(|it| is_failure(it.error_code))
                        {
                            // Kafka counts these as retriable, but they last until a broker returns.
                            Error::check(each.error_code, each.error_message.as_deref()).map_err(
                                |error| {
                                    let lasts = matches!(
                                        error.refused_with(),
                                        Some(
                                            ErrorCode::PreferredLeaderNotAvailable
                                                | ErrorCode::EligibleLeadersNotAvailable
                                        )
                                    );
                                    let error = error.at(&topic.topic, each.partition_id);
                                    if lasts {
                                        error.of_kind(ErrorKind::Config)
                                    } else {
                                        error
                                    }
                                },
                            )?;
                        }
                    }
                    Ok(())
                },
            )?;
        }
        Ok(())
    }

    /// For each leaderless partition of `topics`, which must be in order.
    pub(crate) fn eligible_leaders(
        &mut self,
        topics: &[&str],
    ) -> Result<Vec<EligibleLeaders>, Error> {
        let mut found = Vec::new();
        for mut names in topics.chunks(ITEMS_PER_REQUEST) {
            let mut cursor = None;
            loop {
                let asked = names
                    .iter()
                    .map(|name| TopicRequest::default().with_name(text(name)));
                let request = DescribeTopicPartitionsRequest::default()
                    .with_topics(asked.collect())
                    .with_cursor(cursor);
                let reply = self.call(AdminTarget::Any, Effect::Idempotent, &request, Ok)?;
                for topic in reply.topics {
                    let name = topic.name.unwrap_or_default();
                    let leaderless = topic.partitions.into_iter().filter(|it| *it.leader_id < 0);
                    found.extend(leaderless.map(|each| EligibleLeaders {
                        partition: TopicPartition::new(name.as_str(), each.partition_index),
                        eligible: ids(&each.eligible_leader_replicas.unwrap_or_default()),
                        last_known: ids(&each.last_known_elr.unwrap_or_default()),
                    }));
                }
                let Some(next) = reply.next_cursor else { break };
                names = &names[names.partition_point(|name| *name < next.topic_name.as_str())..];
                cursor = Some(
                    Cursor::default()
                        .with_topic_name(next.topic_name)
                        .with_partition_index(next.partition_index),
                );
            }
        }
        Ok(found)
    }

    pub(crate) fn unregister_broker(&mut self, id: i32) -> Result<(), Error> {
        let request = UnregisterBrokerRequest::default().with_broker_id(BrokerId(id));
        self.call(
            AdminTarget::Controller,
            Effect::NotIdempotent,
            &request,
            |reply| check_change(reply.error_code, reply.error_message.as_deref()),
        )
        .map_err(|error| error.about(format_args!("broker {id}")))
    }
}
