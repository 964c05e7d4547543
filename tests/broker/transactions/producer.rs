//! A transactional producer whose requests a test sends one by one, and what a consumer then sees.

use std::collections::HashMap;

pub use hayase::coordinator::transaction::TransactionProtocol::{self, V1, V2};
use hayase::protocol::ErrorCode::{self, *};
use hayase::protocol::ProducerId;
use hayase::protocol::batch::{BatchBuilder, Batches, Compression, Marker};
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::*;

use crate::support::*;

pub const TOPIC: &str = "t";

#[derive(Clone)]
pub struct Producer {
    pub name: TransactionalId,
    pub protocol: TransactionProtocol,
    pub id: i64,
    pub epoch: i16,
    /// Where it writes: [`TOPIC`] at first.
    pub topic: &'static str,
    /// The next for each topic and partition.
    sequences: HashMap<(&'static str, i32), i32>,
}

/// Repeats a request for as long as a client would, without looking for another broker.
#[track_caller]
pub fn patiently(mut code: impl FnMut() -> i16) -> Result<(), ErrorCode> {
    wait_for("a final answer", || match error_of(code()) {
        Some(
            ConcurrentTransactions
            | CoordinatorLoadInProgress
            | CoordinatorNotAvailable
            | NotEnoughReplicas,
        ) => None,
        code => Some(code.map_or(Ok(()), Err)),
    })
}

#[track_caller]
pub fn find_coordinator(client: &mut Client, name: &str) -> i32 {
    let find = message!(FindCoordinatorRequest; key: text(name), key_type: 1);
    wait_for("a coordinator", || {
        let found = client.call(3, &find);
        (found.error_code == 0).then_some(found.node_id.0)
    })
}

impl Producer {
    #[track_caller]
    pub fn start(
        coordinator: &mut Client,
        name: &str,
        protocol: TransactionProtocol,
        timeout_ms: i32,
    ) -> Self {
        find_coordinator(coordinator, name);
        let name = TransactionalId(text(name));
        let init = message!(InitProducerIdRequest;
            transactional_id: Some(name.clone()), transaction_timeout_ms: timeout_ms);
        let mut reply = InitProducerIdResponse::default();
        let code = || {
            reply = coordinator.call(5, &init);
            reply.error_code
        };
        patiently(code).unwrap();
        Self {
            name,
            protocol,
            id: reply.producer_id.0,
            epoch: reply.producer_epoch,
            topic: TOPIC,
            sequences: HashMap::new(),
        }
    }

    /// What the first protocol needs before a partition's first batch.
    #[track_caller]
    pub fn add(&self, coordinator: &mut Client, partition: i32) -> Result<(), ErrorCode> {
        if self.protocol == V2 {
            return Ok(());
        }
        let request = message!(AddPartitionsToTxnRequest;
            v3_and_below_transactional_id: self.name.clone(),
            v3_and_below_producer_id: self.id.into(), v3_and_below_producer_epoch: self.epoch,
            v3_and_below_topics: vec![message!(AddPartitionsToTxnTopic;
                name: topic_name(self.topic), partitions: vec![partition])]);
        patiently(|| {
            let topics = coordinator.call(3, &request).results_by_topic_v3_and_below;
            topics[0].results_by_partition[0].partition_error_code
        })
    }

    #[track_caller]
    pub fn produce(
        &mut self,
        leader: &mut Client,
        index: i32,
        value: &str,
    ) -> Result<(), ErrorCode> {
        let sequence = self.sequences.entry((self.topic, index)).or_default();
        let mut batch = BatchBuilder::new(Compression::None);
        batch.set_producer(ProducerId(self.id), self.epoch, *sequence);
        batch.set_transactional();
        // It is the key too, for compacted topics.
        let value = Some(value.as_bytes());
        batch.push(now_ms(), value, value, &[]);
        let request = produce_request(self.topic, index, batch.finish());
        let request = request.with_transactional_id(Some(self.name.clone()));
        let version = if self.protocol == V1 { 10 } else { 12 };
        patiently(|| {
            leader.call(version, &request).responses[0].partition_responses[0].error_code
        })?;
        *sequence += 1;
        Ok(())
    }

    /// [`Self::add`] and [`Self::produce`], on a broker that is both coordinator and leader.
    #[track_caller]
    pub fn write(&mut self, broker: &mut Client, partition: i32, value: &str) {
        self.add(broker, partition).unwrap();
        self.produce(broker, partition, value).unwrap();
    }

    #[track_caller]
    pub fn end(&mut self, coordinator: &mut Client, commit: bool) -> Result<(), ErrorCode> {
        let request = message!(EndTxnRequest;
            transactional_id: self.name.clone(), producer_id: self.id.into(),
            producer_epoch: self.epoch, committed: commit);
        patiently(|| {
            let reply = coordinator.call(if self.protocol == V1 { 3 } else { 5 }, &request);
            if reply.producer_epoch >= 0 {
                (self.id, self.epoch) = (reply.producer_id.0, reply.producer_epoch);
                self.sequences.clear();
            }
            reply.error_code
        })
    }

    /// Empty if the coordinator does not know the id.
    #[track_caller]
    pub fn state(&self, coordinator: &mut Client) -> String {
        let ids = vec![self.name.clone()];
        let reply = coordinator.call(
            0,
            &message!(DescribeTransactionsRequest; transactional_ids: ids),
        );
        reply.transaction_states[0].transaction_state.to_string()
    }
}

/// What `read_committed` shows of a small partition, once no transaction is open in it.
#[track_caller]
pub fn committed(leader: &mut Client, partition: i32) -> Vec<String> {
    committed_in(leader, TOPIC, partition)
}

#[track_caller]
pub fn committed_in(leader: &mut Client, topic: &str, partition: i32) -> Vec<String> {
    let request = fetch_request(topic, partition, 0).with_isolation_level(1);
    let fetched = wait_for("the partition's transactions to end", || {
        let data = leader.call(12, &request).responses[0].partitions.remove(0);
        (data.error_code == 0 && data.last_stable_offset == data.high_watermark).then_some(data)
    });
    let aborted = fetched.aborted_transactions.unwrap_or_default();
    let (mut hidden, mut values) = (Vec::new(), Vec::new());
    for batch in Batches::new(&fetched.records.unwrap()) {
        let batch = batch.unwrap();
        let (id, offset) = (batch.header.producer_id.0, batch.header.base_offset.0);
        if (aborted.iter()).any(|it| (it.producer_id.0, it.first_offset) == (id, offset)) {
            hidden.push(id);
        }
        if Marker::read(&batch).is_some() {
            hidden.retain(|it| *it != id);
        } else if !hidden.contains(&id) {
            let value = stored_records(batch.bytes()).remove(0).value.unwrap();
            values.push(String::from_utf8(value.into()).unwrap());
        }
    }
    values
}
