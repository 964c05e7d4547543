//! CreatePartitions: raises a topic's partition count.

use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::{CreatePartitionsRequest, CreatePartitionsResponse};

use super::RequestContext;
use super::admin::{self, Charge, from_wire};
use crate::metadata::{Command, MorePartitions};
use crate::security::acl::Operation;

const FIRST_VERSION_WITH_QUOTA: i16 = 3;

pub(super) async fn handle(
    cx: &RequestContext,
    request: CreatePartitionsRequest,
) -> CreatePartitionsResponse {
    let (names, topics): (Vec<_>, _) =
        admin::reject_duplicates(request.topics, |topic| topic.name.clone())
            .into_iter()
            .map(|(topic, unique)| {
                let assignments = topic.assignments.map(|assignments| {
                    assignments
                        .iter()
                        .map(|each| from_wire(&each.broker_ids))
                        .collect()
                });
                let more = MorePartitions {
                    name: topic.name.to_string(),
                    count: topic.count,
                    assignments,
                };
                let authorized = cx.authorize_topic(Operation::Alter, &topic.name);
                (
                    topic.name,
                    unique.and(authorized.map_err(admin::denied)).map(|()| more),
                )
            })
            .unzip();
    let validate_only = request.validate_only;
    let command = |topics| Command::CreatePartitions {
        topics,
        validate_only,
    };
    let charge = Charge::of(cx, FIRST_VERSION_WITH_QUOTA, validate_only);
    let image = cx.shard.image();
    let added = |more: &MorePartitions| {
        let now = image
            .topic(&more.name)
            .map_or(usize::MAX, |it| it.partitions.len());
        usize::try_from(more.count).unwrap_or(0).saturating_sub(now)
    };
    let results = admin::submit_mutations(cx, charge, topics, added, command).await;

    let replies = names.into_iter().zip(results).map(|(name, result)| {
        let (error_code, message) = admin::error_fields(&result);
        CreatePartitionsTopicResult::default()
            .with_name(name)
            .with_error_code(error_code)
            .with_error_message(message)
    });
    CreatePartitionsResponse::default().with_results(replies.collect())
}
