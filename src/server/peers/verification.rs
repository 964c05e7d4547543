//! Transaction verifications as AddPartitionsToTxn requests to another broker's coordinator.

use kafka_protocol::messages::add_partitions_to_txn_request::{
    AddPartitionsToTxnTopic, AddPartitionsToTxnTransaction,
};
use kafka_protocol::messages::add_partitions_to_txn_response::AddPartitionsToTxnResult;
use kafka_protocol::messages::{AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, TopicName};
use kafka_protocol::protocol::StrBytes;

use super::batching::{BatchedPeerRequest, PartitionErrorCodes};
use crate::coordinator::transaction::TopicPartitionSet;
use crate::coordinator::{ProducerIdAndEpoch, by_topic};

pub struct TxnVerification {
    pub id: StrBytes,
    pub producer: ProducerIdAndEpoch,
    /// Whether to add the partitions to the transaction, instead of only checking for them.
    pub add: bool,
}

impl BatchedPeerRequest for TxnVerification {
    type Request = AddPartitionsToTxnRequest;
    const VERSION: i16 = 5;

    fn request<'a>(
        items: impl Iterator<Item = (&'a Self, &'a TopicPartitionSet)>,
    ) -> Self::Request {
        let topic = |(name, indexes)| {
            AddPartitionsToTxnTopic::default()
                .with_name(TopicName(name))
                .with_partitions(indexes)
        };
        let transactions = items.map(|(check, partitions)| {
            AddPartitionsToTxnTransaction::default()
                .with_transactional_id(check.id.clone().into())
                .with_producer_id(check.producer.id.0.into())
                .with_producer_epoch(check.producer.epoch)
                .with_verify_only(!check.add)
                .with_topics(by_topic(partitions).into_iter().map(topic).collect())
        });
        AddPartitionsToTxnRequest::default().with_transactions(transactions.collect())
    }

    fn codes(response: AddPartitionsToTxnResponse) -> Vec<PartitionErrorCodes> {
        let codes = |transaction: AddPartitionsToTxnResult| {
            let topics = transaction.topic_results.into_iter().flat_map(|topic| {
                topic.results_by_partition.into_iter().map(move |it| {
                    let partition = (topic.name.0.clone(), it.partition_index);
                    (partition, it.partition_error_code)
                })
            });
            topics.collect()
        };
        let transactions = response.results_by_transaction.into_iter();
        transactions.map(codes).collect()
    }
}
