//! Brokers, the metadata quorum, and moving replicas. Only the command line uses these.

use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::messages::describe_quorum_response::ReplicaState;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, DescribeClusterRequest, DescribeQuorumRequest,
    ElectLeadersRequest, ListPartitionReassignmentsRequest, UnregisterBrokerRequest,
};

use super::topics::{OPERATION_APPEND, OPERATION_DELETE, OPERATION_SET, OPERATION_SUBTRACT};
use super::{Admin, AdminTarget, BrokerInfo, Effect, ITEMS_PER_REQUEST, check_change, ids, only};
use crate::client::engine::wire::text;
use crate::client::{Error, TopicPartition};
use crate::config::Edit;
use crate::protocol::{AUTO_REBALANCE_TAG, DRAINED_TAG, ErrorCode};

const BROKER_RESOURCE: i8 = 4;

/// Every registered broker, whether or not it is live.
pub(crate) struct DescribedCluster {
    pub cluster_id: String,
    pub rebalances_by_itself: bool,
    /// Ordered by id.
    pub brokers: Vec<DescribedBroker>,
}

pub(crate) struct DescribedBroker {
    pub info: BrokerInfo,
    pub is_fenced: bool,
    pub is_drained: bool,
}

/// The metadata quorum, as its leader sees it.
pub(crate) struct QuorumInfo {
    pub leader: i32,
    pub term: i32,
    pub voters: Vec<i32>,
    /// The voters that the leader has not heard from lately.
    pub silent: Vec<i32>,
}

/// A partition whose replicas are being moved.
pub(crate) struct OngoingReassignment {
    pub partition: TopicPartition,
    pub adding: Vec<i32>,
    pub removing: Vec<i32>,
}

/// Longer than the pause between the heartbeats that voters answer.
const SILENT_VOTER_MS: i64 = 1000;

impl Admin {
    pub(crate) fn describe_cluster(&mut self) -> Result<DescribedCluster, Error> {
        let request = DescribeClusterRequest::default().with_include_fenced_brokers(true);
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
            brokers,
        })
    }

    /// `None`, without retries, if the broker can reach no controller.
    pub(crate) fn quorum(&mut self) -> Result<Option<QuorumInfo>, Error> {
        let topic = TopicData::default()
            .with_topic_name(text("__cluster_metadata"))
            .with_partitions(vec![PartitionData::default()]);
        let request = DescribeQuorumRequest::default().with_topics(vec![topic]);
        self.call(AdminTarget::Any, Effect::Idempotent, &request, |reply| {
            let state = Error::check(reply.error_code, None)
                .and_then(|()| only(only(reply.topics)?.partitions))
                .and_then(|state| Error::check(state.error_code, None).map(|()| state));
            let state = match state {
                Err(error) if error.is_transient() => return Ok(None),
                state => state?,
            };
            let id = |voter: &ReplicaState| *voter.replica_id;
            let mut voters: Vec<_> = state.current_voters.iter().map(id).collect();
            voters.sort_unstable();
            voters.dedup();
            let latest_ms = state
                .current_voters
                .iter()
                .map(|it| it.last_fetch_timestamp)
                .max();
            let is_silent =
                |it: &&ReplicaState| Some(it.last_fetch_timestamp + SILENT_VOTER_MS) < latest_ms;
            let silent = state
                .current_voters
                .iter()
                .filter(is_silent)
                .map(id)
                .collect();
            Ok((*state.leader_id >= 0).then_some(QuorumInfo {
                leader: *state.leader_id,
                term: state.leader_epoch,
                voters,
                silent,
            }))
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
            ErrorCode::ElectionNotNeeded,
            ErrorCode::PreferredLeaderNotAvailable,
            ErrorCode::UnknownTopicOrPartition,
        ]
        .map(|code| code.code());
        for partitions in partitions.chunks(ITEMS_PER_REQUEST) {
            let topics = partitions.chunk_by(|a, b| a.topic == b.topic).map(|group| {
                TopicPartitions::default()
                    .with_topic(text(&group[0].topic))
                    .with_partitions(group.iter().map(|each| each.partition).collect())
            });
            let request = ElectLeadersRequest::default()
                .with_topic_partitions(Some(topics.collect()))
                .with_timeout_ms(self.timeout_ms());
            self.call(
                AdminTarget::Controller,
                Effect::Idempotent,
                &request,
                |reply| {
                    Error::check(reply.error_code, None)?;
                    (reply.replica_election_results.iter())
                        .flat_map(|topic| &topic.partition_result)
                        .filter(|each| !passed_over.contains(&each.error_code))
                        .try_for_each(|each| {
                            Error::check(each.error_code, each.error_message.as_deref())
                        })
                },
            )?;
        }
        Ok(())
    }

    /// Like [`Self::alter_topic_config`], for one live broker.
    pub(crate) fn alter_broker_config(
        &mut self,
        id: i32,
        changes: &[(&str, Option<&str>)],
    ) -> Result<(), Error> {
        self.alter_config(
            AdminTarget::Broker(id),
            BROKER_RESOURCE,
            &id.to_string(),
            changes,
        )
        .map_err(|error| error.about(format_args!("broker {id}")))
    }

    /// Changes one of the defaults for all brokers.
    pub(crate) fn edit_cluster_config(&mut self, key: &str, edit: &Edit) -> Result<(), Error> {
        let change = match edit {
            Edit::Set(value) => (key, OPERATION_SET, Some(&**value)),
            Edit::Delete => (key, OPERATION_DELETE, None),
            Edit::Append(value) => (key, OPERATION_APPEND, Some(&**value)),
            Edit::Subtract(value) => (key, OPERATION_SUBTRACT, Some(&**value)),
        };
        self.edit_config(AdminTarget::Any, BROKER_RESOURCE, "", [change].into_iter())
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
