//! AddOffsetsToTxn: adds a group's partition of `__consumer_offsets` to a transaction.

use kafka_protocol::messages::{AddOffsetsToTxnRequest, AddOffsetsToTxnResponse};

use super::{RequestContext, error_code_of, map_producer_fenced, producer};
use crate::coordinator::partition_of;
use crate::coordinator::transaction::{TransactionProtocol, TransactionRequest};
use crate::metadata::{NewTopic, OFFSETS_TOPIC};
use crate::security::acl::Operation;
use crate::server::coordinators::internal_topic;
use crate::server::coordinators::transactions;

const FIRST_VERSION_WITH_FENCED: i16 = 2;

pub(super) async fn handle(
    cx: &RequestContext,
    request: AddOffsetsToTxnRequest,
) -> AddOffsetsToTxnResponse {
    let added = async {
        cx.authorize_transaction(Operation::Write, &request.transactional_id)?;
        cx.authorize_group(Operation::Read, &request.group_id)?;
        // Clients send this before FindCoordinator for the group, so the topic may not exist yet.
        let topic = internal_topic(&cx.shard, OFFSETS_TOPIC, NewTopic::offsets).await;
        let count = topic.map_err(|refusal| refusal.code)?.partitions.len();
        let add = TransactionRequest::Add {
            producer: producer(request.producer_id, request.producer_epoch),
            partitions: [(OFFSETS_TOPIC.into(), partition_of(&request.group_id, count))].into(),
            protocol: TransactionProtocol::V1,
        };
        transactions::ask(&cx.shard, &request.transactional_id, add).await
    };
    let outcome = (added.await).map_err(map_producer_fenced(cx, FIRST_VERSION_WITH_FENCED));
    AddOffsetsToTxnResponse::default().with_error_code(error_code_of(outcome.map(drop)))
}
