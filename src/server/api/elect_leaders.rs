//! ElectLeaders: preferred and unclean leader elections. Nothing else starts an unclean election.

use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{ElectLeadersRequest, ElectLeadersResponse, TopicName};

use super::RequestContext;
use super::admin::{self, invalid_request, string};
use crate::metadata::{ClusterImage, Command, Election, PartitionState};
use crate::protocol::ErrorCode;
use crate::security::acl::Operation;

const FIRST_VERSION_WITH_ERROR_CODE: i16 = 1;

pub(super) async fn handle(
    cx: &RequestContext,
    request: ElectLeadersRequest,
) -> ElectLeadersResponse {
    let image = cx.shard.image();
    let election = match request.election_type {
        0 => Ok(Election::Preferred),
        1 => Ok(Election::Unclean),
        _ => Err(invalid_request("Unknown election type.")),
    };
    let election = (cx
        .authorize_cluster(Operation::Alter)
        .map_err(admin::denied))
    .and(election);
    let is_for_all = request.topic_partitions.is_none();
    let asked: Vec<_> = match (request.topic_partitions, &election) {
        (Some(topics), _) => topics
            .into_iter()
            .map(|topic| (topic.topic, topic.partitions))
            .collect(),
        (None, Ok(election)) => partitions_needing_election(&image, *election),
        (None, Err(_)) => Vec::new(),
    };

    let named = asked
        .iter()
        .flat_map(|(name, indexes)| indexes.iter().map(move |&index| (name, index)));
    let mut response = ElectLeadersResponse::default();
    let results = match election {
        Ok(election) => {
            let ids = named.map(|(name, index)| admin::find_partition(&image, name, index));
            let command = |partitions| Command::ElectLeaders {
                election,
                partitions,
            };
            admin::submit_partitions(cx, ids.collect(), command).await
        }
        Err(refusal) => {
            if cx.version >= FIRST_VERSION_WITH_ERROR_CODE {
                response.error_code = refusal.code.code();
            }
            vec![Err(refusal); named.count()]
        }
    };

    let mut results = results.into_iter();
    for (name, indexes) in asked {
        let replies = indexes
            .into_iter()
            .zip(&mut results)
            .map(|(index, result)| {
                let (error_code, message) = admin::error_fields(&result);
                PartitionResult::default()
                    .with_partition_id(index)
                    .with_error_code(error_code)
                    .with_error_message(message)
            });
        let not_needed = ErrorCode::ElectionNotNeeded.code();
        let replies = replies.filter(|reply| !is_for_all || reply.error_code != not_needed);
        let topic = ReplicaElectionResult::default()
            .with_topic(name)
            .with_partition_result(replies.collect());
        response.replica_election_results.push(topic);
    }
    response
}

/// Every topic, with those of its partitions whose leader the election could change.
fn partitions_needing_election(
    image: &ClusterImage,
    election: Election,
) -> Vec<(TopicName, Vec<i32>)> {
    let needs_election = |state: &PartitionState| match election {
        Election::Preferred => state.leader != state.replicas.first().copied(),
        Election::Unclean => state.leader.is_none(),
    };
    let topics = image.topics_by_name().into_iter().map(|topic| {
        let partitions = (0..).zip(&topic.partitions);
        let indexes =
            partitions.filter_map(|(index, state)| needs_election(state).then_some(index));
        (TopicName(string(&*topic.name)), indexes.collect())
    });
    topics.collect()
}
