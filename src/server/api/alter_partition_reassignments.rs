//! AlterPartitionReassignments. The response says that a reassignment has started, not that it is complete.

use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse,
};

use super::RequestContext;
use super::admin::{self, from_wire};
use crate::metadata::{Command, Reassignment};
use crate::security::acl::Operation;

pub(super) async fn handle(
    cx: &RequestContext,
    request: AlterPartitionReassignmentsRequest,
) -> AlterPartitionReassignmentsResponse {
    let authorized = cx
        .authorize_cluster(Operation::Alter)
        .map_err(admin::denied);
    let (image, mut moves) = (cx.shard.image(), Vec::new());
    for topic in &request.topics {
        moves.extend(topic.partitions.iter().map(|asked| {
            authorized.clone()?;
            let found = admin::find_partition(&image, &topic.name, asked.partition_index);
            found.map(|partition| Reassignment {
                partition,
                replicas: asked.replicas.as_deref().map(from_wire),
            })
        }));
    }
    let may_change_factor = request.allow_replication_factor_change;
    let command = |moves| Command::Reassign {
        moves,
        may_change_factor,
    };
    let mut results = admin::submit_partitions(cx, moves, command)
        .await
        .into_iter();

    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut results);
        let replies = partitions.map(|(asked, result)| {
            let (error_code, message) = admin::error_fields(&result);
            ReassignablePartitionResponse::default()
                .with_partition_index(asked.partition_index)
                .with_error_code(error_code)
                .with_error_message(message)
        });
        ReassignableTopicResponse::default()
            .with_partitions(replies.collect())
            .with_name(topic.name)
    });
    let (error_code, message) = admin::error_fields(&authorized);
    AlterPartitionReassignmentsResponse::default()
        .with_allow_replication_factor_change(may_change_factor)
        .with_error_code(error_code)
        .with_error_message(message)
        .with_responses(topics.collect())
}
